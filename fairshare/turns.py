"""When each organisation, team and person was last served. A tie goes to whoever was served longest ago."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice

from fairshare.tickets import TreePath

# Past this many, the oldest entry is dropped. It then counts as never served, which ranks it the same way.
REMEMBERED_TURNS = 65_536
HANDOVER_TURNS = 256


class Turns:
    def __init__(self) -> None:
        # Every request writes here three times, which costs several times as much with cachetools.
        self._last: OrderedDict[TreePath, int] = OrderedDict()
        self._count = 0

    def last(self, path: TreePath) -> int:
        """The number of its latest dispatch, counting from 1; 0 if it has had none."""
        return self._last.get(path, 0)

    def take(self, paths: Iterable[TreePath]) -> None:
        self._count += 1
        for path in paths:
            self._last[path] = self._count
            self._last.move_to_end(path)
        while len(self._last) > REMEMBERED_TURNS:
            self._last.popitem(last=False)

    def latest(self) -> list[TreePath]:
        """In the order in which they were served."""
        return list(islice(reversed(self._last), HANDOVER_TURNS))[::-1]
