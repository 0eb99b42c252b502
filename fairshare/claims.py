"""Slots that a server keeps, as they come free, for a waiter that is owed them."""

from collections.abc import Iterator

from fairshare.holdings import Tally
from fairshare.tickets import Ticket


class Claims:
    def __init__(self) -> None:
        self.on_server: Tally[str] = Tally()
        self.by_org: Tally[str] = Tally()
        # Waiter -> server. A claim is covered once enough borrowers are being cancelled for it.
        self.covered: dict[Ticket, str] = {}
        self.open: dict[Ticket, str] = {}

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self.covered or ticket in self.open

    def __iter__(self) -> Iterator[tuple[Ticket, str]]:
        """In the order of service. Covered claims lead, so that no other takes what was freed for them."""
        yield from self.covered.items()
        yield from self.open.items()

    def add(self, ticket: Ticket, server: str, covered: bool) -> None:
        (self.covered if covered else self.open)[ticket] = server
        self.on_server.add(server, ticket.need.slots)
        self.by_org.add(ticket.org, ticket.need.slots)

    def remove(self, ticket: Ticket) -> None:
        server = (self.covered if ticket in self.covered else self.open).pop(ticket)
        self.on_server.add(server, -ticket.need.slots)
        self.by_org.add(ticket.org, -ticket.need.slots)

    def reopen(self, server: str) -> None:
        """For when slots that were on their way will not come."""
        reopened = {ticket: name for ticket, name in self.covered.items() if name == server}
        for ticket in reopened:
            del self.covered[ticket]
        self.open = reopened | self.open

    def ahead_of(self, ticket: Ticket, server: str) -> int:
        if self.open.get(ticket) != server:
            return self.on_server[server]
        ahead = 0
        for other, name in self:
            if other is ticket:
                break
            if name == server:
                ahead += other.need.slots
        return ahead
