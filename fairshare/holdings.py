"""Who holds how many slots, and where. Every rule reads its counts from here."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import TypeVar

from fairshare.tickets import Dispatch, Member, Ticket

Name = TypeVar("Name", bound=Hashable)

# Whoever is forgotten counts as never served, which is nearly true by then.
REMEMBERED_TURNS = 65_536


class Tally(dict[Name, int]):
    """Counts that keep no zeros, so that they do not grow with everyone who ever came."""

    def __missing__(self, name: Name) -> int:
        return 0

    def add(self, name: Name, amount: int) -> None:
        if total := self.get(name, 0) + amount:
            self[name] = total
        else:
            self.pop(name, None)


class Holdings:
    def __init__(self) -> None:
        self.on_server: Tally[str] = Tally()
        self.by_member: Tally[Member] = Tally()
        self.within_share: Tally[str] = Tally()

    def of(self, org: str) -> int:
        return self.by_member.get((org,), 0)

    def take(self, dispatch: Dispatch) -> None:
        self._add(dispatch, dispatch.slots)

    def release(self, dispatch: Dispatch) -> None:
        self._add(dispatch, -dispatch.slots)

    def _add(self, dispatch: Dispatch, slots: int) -> None:
        self.on_server.add(dispatch.server, slots)
        for member in dispatch.ticket.lineage:
            self.by_member.add(member, slots)
        if not dispatch.borrowed:
            self.within_share.add(dispatch.ticket.org, slots)


class Turns:
    """Who was served longest ago: the lowest number, 0 for never."""

    def __init__(self) -> None:
        self._last: OrderedDict[Member, int] = OrderedDict()
        self._count = 0

    def last(self, member: Member) -> int:
        return self._last.get(member, 0)

    def take(self, ticket: Ticket) -> list[int]:
        """Returns what `restore` needs to take the turn back."""
        self._count += 1
        before = []
        for member in ticket.lineage:
            before.append(self._last.pop(member, 0))
            self._last[member] = self._count
        while len(self._last) > REMEMBERED_TURNS:
            self._last.popitem(last=False)
        return before

    def restore(self, ticket: Ticket, before: list[int]) -> None:
        self._last.update(zip(ticket.lineage, before, strict=True))
