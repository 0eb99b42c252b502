"""A counter that drops its zeros, so that it does not grow with every name that it has ever seen."""

from collections.abc import Hashable
from typing import TypeVar

Name = TypeVar("Name", bound=Hashable)


class Counts(dict[Name, int]):
    def __missing__(self, name: Name) -> int:
        return 0

    def add(self, name: Name, amount: int) -> None:
        if total := self.get(name, 0) + amount:
            self[name] = total
        else:
            self.pop(name, None)
