"""A sorted collection whose items can be moved or removed, which `heapq` does not offer."""

from bisect import bisect_left
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)
SortKey = tuple[Any, ...]


class SortedItems(Generic[Item]):
    """Items by distinct keys, the lowest first.

    These are plain sorted lists: shifting 10,000 pointers takes less time than sifting a heap in Python.
    """

    __slots__ = ("_items", "_key_of", "_keys")

    def __init__(self) -> None:
        self._keys: list[SortKey] = []
        self._items: list[Item] = []
        self._key_of: dict[Item, SortKey] = {}

    def __len__(self) -> int:
        return len(self._items)

    def first(self) -> tuple[SortKey, Item]:
        return self._keys[0], self._items[0]

    def put(self, item: Item, key: SortKey) -> None:
        self.discard(item)
        place = bisect_left(self._keys, key)
        self._keys.insert(place, key)
        self._items.insert(place, item)
        self._key_of[item] = key

    def discard(self, item: Item) -> None:
        if (key := self._key_of.pop(item, None)) is not None:
            place = bisect_left(self._keys, key)
            del self._keys[place], self._items[place]
