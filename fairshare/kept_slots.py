"""Slots that a server keeps, as they come free, for one waiting ticket whose turn it is.

Without this, requests for one slot would take each slot before a request for several had enough, and a
slot freed by a reclaim could go to someone else.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from fairshare.counts import Counts
from fairshare.tickets import Ticket, TreePath


class KeptFor(IntEnum):
    """In the order of service."""

    # Victims are being stopped for it.
    RECLAIM = 0
    # These two wait for running requests to finish. An owner may take what is kept for a borrower.
    OWNER = 1
    BORROWER = 2


class Keep(NamedTuple):
    ticket: Ticket
    server: str
    kind: KeptFor


class KeptSlots:
    def __init__(self) -> None:
        self.by_ticket: dict[Ticket, Keep] = {}
        self.on_server: Counts[str] = Counts()
        self.for_borrowers: Counts[str] = Counts()
        self.by_path: Counts[TreePath] = Counts()

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self.by_ticket

    def __iter__(self) -> Iterator[Keep]:
        return iter(sorted(self.by_ticket.values(), key=lambda keep: keep.kind))

    def add(self, ticket: Ticket, server: str, kind: KeptFor) -> None:
        keep = self.by_ticket[ticket] = Keep(ticket, server, kind)
        self._count(keep, ticket.need.slots)

    def remove(self, ticket: Ticket) -> None:
        self._count(self.by_ticket.pop(ticket), -ticket.need.slots)

    def ahead_of(self, ticket: Ticket, server: str) -> int:
        """The slots that this server keeps for others, and that a reclaim for this ticket must leave them."""
        ahead = 0
        for keep in self:
            if keep.server == server:
                if keep.ticket is ticket or keep.kind is KeptFor.BORROWER:
                    break
                ahead += keep.ticket.need.slots
        return ahead

    def _count(self, keep: Keep, slots: int) -> None:
        self.on_server.add(keep.server, slots)
        if keep.kind is KeptFor.BORROWER:
            self.for_borrowers.add(keep.server, slots)
        for path in keep.ticket.paths:
            self.by_path.add(path, slots)
