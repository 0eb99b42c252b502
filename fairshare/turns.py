"""When each organisation, team and person was last served. A tie goes to whoever was served longest ago."""

from collections import OrderedDict

from fairshare.tickets import Ticket, TreePath

# Past this many, the oldest entry is dropped. It then counts as never served, which ranks it the same way.
REMEMBERED_TURNS = 65_536


class Turns:
    def __init__(self) -> None:
        # Every request writes here three times, which costs several times as much with cachetools.
        self._last: OrderedDict[TreePath, int] = OrderedDict()
        self._count = 0

    def last(self, path: TreePath) -> int:
        """The number of its latest dispatch, counting from 1; 0 if it has had none."""
        return self._last.get(path, 0)

    def take(self, ticket: Ticket) -> list[int]:
        """Returns what `restore` needs to take the turn back."""
        self._count += 1
        before = []
        for path in ticket.paths:
            before.append(self._last.pop(path, 0))
            self._last[path] = self._count
        while len(self._last) > REMEMBERED_TURNS:
            self._last.popitem(last=False)
        return before

    def restore(self, ticket: Ticket, before: list[int]) -> None:
        self._last.update(zip(ticket.paths, before, strict=True))
