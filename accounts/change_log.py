"""Says whether a caller has been touched by a change since it was read, without a search."""

from itertools import takewhile

from accounts.callers import Caller
from accounts.changes import EVERYTHING, Change

# Past this, the log is emptied, and every caller counts as changed once.
MAX_CHANGES = 50_000


class ChangeLog:
    def __init__(self) -> None:
        self.count = 0
        # The count after each subject's latest change, oldest first, and after the latest to everything.
        self._latest: dict[Change, int] = {}
        self._everything = 0

    def add(self, change: Change) -> None:
        self.count += 1
        if change == EVERYTHING or len(self._latest) >= MAX_CHANGES:
            self._latest, self._everything = {}, self.count
        else:
            self._latest.pop(change, None)
            self._latest[change] = self.count

    def since(self, count: int) -> list[Change] | None:
        """None if everything has changed."""
        if self._everything > count:
            return None
        return list(takewhile(lambda change: self._latest[change] > count, reversed(self._latest)))

    def touches(self, caller: Caller, since: int) -> bool:
        if since == self.count:
            return False
        changes = [
            Change("org", caller.org),
            Change("team", caller.team),
            Change("user", str(caller.user_id)),
            Change("key", caller.key_id),
        ]
        if caller.front_end:
            changes += [Change("org", caller.front_end.team.org), Change("team", caller.front_end.team.name)]
            changes += [Change("user", str(user_id)) for user_id in caller.out_of_reach]
        return self._everything > since or any(self._latest.get(change, 0) > since for change in changes)
