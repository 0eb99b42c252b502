"""Slots that a server keeps, as they come free, for one waiting ticket that is within its reservation.

Without this, requests for one slot would take each slot before a request for several had enough, and a
slot freed by a reclaim could go to someone else.
"""

from collections.abc import Iterator

from fairshare.counts import Counts
from fairshare.tickets import Ticket


class KeptSlots:
    def __init__(self) -> None:
        self.on_server: Counts[str] = Counts()
        self.by_org: Counts[str] = Counts()
        # Ticket -> server, for tickets whose slots are being freed by reclaiming borrowers.
        self.with_reclaim: dict[Ticket, str] = {}
        # Ticket -> server, for tickets that wait for running requests to finish.
        self.without_reclaim: dict[Ticket, str] = {}

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self.with_reclaim or ticket in self.without_reclaim

    def __iter__(self) -> Iterator[tuple[Ticket, str]]:
        """In the order of service. Tickets with a reclaim come first, so that they get the slots it frees."""
        yield from self.with_reclaim.items()
        yield from self.without_reclaim.items()

    def add(self, ticket: Ticket, server: str, with_reclaim: bool) -> None:
        (self.with_reclaim if with_reclaim else self.without_reclaim)[ticket] = server
        self.on_server.add(server, ticket.need.slots)
        self.by_org.add(ticket.org, ticket.need.slots)

    def remove(self, ticket: Ticket) -> None:
        server = (self.with_reclaim if ticket in self.with_reclaim else self.without_reclaim).pop(ticket)
        self.on_server.add(server, -ticket.need.slots)
        self.by_org.add(ticket.org, -ticket.need.slots)

    def forget_reclaims(self, server: str) -> None:
        """A reclaim on this server was called off, so its tickets can no longer count on theirs."""
        affected = {ticket: name for ticket, name in self.with_reclaim.items() if name == server}
        for ticket in affected:
            del self.with_reclaim[ticket]
        self.without_reclaim = affected | self.without_reclaim

    def ahead_of(self, ticket: Ticket, server: str) -> int:
        """The slots that this server keeps for tickets that will be served before this one."""
        if self.without_reclaim.get(ticket) != server:
            return self.on_server[server]
        ahead = 0
        for other, name in self:
            if other is ticket:
                break
            if name == server:
                ahead += other.need.slots
        return ahead
