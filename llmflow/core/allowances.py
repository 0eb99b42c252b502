"""An amount for each of many holders, which refills evenly. It is kept in one process."""

from collections.abc import Hashable

from cachetools import LRUCache

MAX_HOLDERS = 50_000


class Allowances:
    def __init__(self, size: float, per_second: float) -> None:
        self._size, self._per_second = size, per_second
        # What each holder had left after they last spent, and when.
        self._left: LRUCache[Hashable, tuple[float, float]] = LRUCache(MAX_HOLDERS)

    def left(self, holder: Hashable, now: float) -> float:
        if holder not in self._left:
            return self._size
        left, at = self._left[holder]
        return min(self._size, left + max(0.0, now - at) * self._per_second)

    def spend(self, holder: Hashable, amount: float, now: float) -> None:
        """It may leave a debt."""
        self._left[holder] = (self.left(holder, now) - amount, now)
