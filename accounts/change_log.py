"""Says whether a caller has been touched by a change since it was read, without a search."""

from accounts.callers import Caller
from accounts.changes import EVERYTHING, Change

# Past this, the log is emptied, and every caller counts as changed once.
MAX_CHANGES = 50_000


class ChangeLog:
    def __init__(self) -> None:
        self.count = 0
        # The count after each subject's latest change, and after the latest change to everything.
        self._latest: dict[Change, int] = {}
        self._everything = 0

    def add(self, change: Change) -> None:
        self.count += 1
        if change == EVERYTHING or len(self._latest) >= MAX_CHANGES:
            self._latest, self._everything = {}, self.count
        else:
            self._latest[change] = self.count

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
            changes += [Change("org", caller.front_end.org), Change("team", caller.front_end.team)]
        return self._everything > since or any(self._latest.get(change, 0) > since for change in changes)
