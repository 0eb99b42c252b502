"""Every ticket that is waiting, and which to refuse when there are too many or one has waited too long."""

import math
from collections.abc import Callable, Iterator
from operator import attrgetter

from fairshare.counts import Counts
from fairshare.settings import Settings
from fairshare.sorted_items import SortedItems
from fairshare.tickets import Ticket


class WaitingTotals:
    """The number and bytes of waiting requests, as a tree: pool, organisations, teams, people.

    Only the leaves, which are people, list the tickets themselves.
    """

    __slots__ = ("children", "requests", "size", "tickets")

    def __init__(self) -> None:
        self.requests = self.size = 0
        self.children: dict[str, WaitingTotals] = {}
        self.tickets: dict[Ticket, None] = {}

    def add(self, ticket: Ticket, path: tuple[str, ...]) -> None:
        self.requests += 1
        self.size += ticket.size
        if not path:
            self.tickets[ticket] = None
            return
        if path[0] not in self.children:
            self.children[path[0]] = WaitingTotals()
        self.children[path[0]].add(ticket, path[1:])

    def remove(self, ticket: Ticket, path: tuple[str, ...]) -> None:
        self.requests -= 1
        self.size -= ticket.size
        if not path:
            del self.tickets[ticket]
            return
        self.children[path[0]].remove(ticket, path[1:])
        if not self.children[path[0]].requests:
            del self.children[path[0]]


class Waiters:
    def __init__(self) -> None:
        self.tickets: dict[Ticket, None] = {}
        self.slots: Counts[str] = Counts()
        self._new = WaitingTotals()
        # Retried and reclaimed tickets have a bound of their own, so that new requests cannot push them out.
        self._requeued: dict[Ticket, None] = {}
        self._by_age: dict[bool, SortedItems[Ticket]] = {False: SortedItems(), True: SortedItems()}

    def add(self, ticket: Ticket) -> None:
        self.tickets[ticket] = None
        self.slots.add(ticket.org, ticket.need.slots)
        self._by_age[ticket.batch].put(ticket, (ticket.queued_at, ticket.arrival))
        if ticket.attempts:
            self._requeued[ticket] = None
        else:
            self._new.add(ticket, ticket.paths[-1])

    def remove(self, ticket: Ticket) -> None:
        del self.tickets[ticket]
        self.slots.add(ticket.org, -ticket.need.slots)
        self._by_age[ticket.batch].discard(ticket)
        if ticket.attempts:
            del self._requeued[ticket]
        else:
            self._new.remove(ticket, ticket.paths[-1])

    def deadlines(self, settings: Settings) -> Iterator[tuple[float, Ticket]]:
        """The interactive and the batch ticket that will time out first, each with its deadline."""
        for batch, by_age in self._by_age.items():
            if by_age:
                _, ticket = by_age.first()
                yield ticket.queued_at + settings.timeout(batch), ticket

    def expired(self, settings: Settings, now: float) -> Ticket | None:
        return next((ticket for deadline, ticket in self.deadlines(settings) if deadline <= now), None)

    def excess(self, settings: Settings) -> Ticket | None:
        """The next ticket to refuse because the queue is too full, or None if it is within its bounds."""
        if self._new.size > settings.queue_bytes and (oversized := self._oversized(settings)):
            return oversized
        if self._new.requests > settings.queue_size:
            return self._newest_of_heaviest(settings, attrgetter("requests"))
        if self._new.size > settings.queue_bytes:
            return self._newest_of_heaviest(settings, attrgetter("size"))
        if len(self._requeued) > settings.queue_size + settings.capacity * settings.overcommit:
            return next(reversed(self._requeued))
        return None

    def _oversized(self, settings: Settings) -> Ticket | None:
        """The newest ticket, if it is larger than `queue_bytes` by itself."""
        newest = next(reversed(self.tickets))
        return newest if newest.size > settings.queue_bytes and not newest.attempts else None

    def _newest_of_heaviest(self, settings: Settings, amount: Callable[[WaitingTotals], int]) -> Ticket:
        """From the organisation with most queued for its share, then the team, then the person."""

        def heaviest(totals: WaitingTotals, share_of: Callable[[str], float]) -> WaitingTotals:
            def queued_per_share(name: str) -> tuple[float, int]:
                queued, share = amount(totals.children[name]), share_of(name)
                return (queued / share if share else math.inf if queued else 0), queued

            # `max` keeps the first of equals, so a tie goes against whoever began to wait last.
            return totals.children[max(reversed(totals.children), key=queued_per_share)]

        org = heaviest(self._new, lambda org: float(settings.shares.get(org, 0)))
        person = heaviest(heaviest(org, settings.weight), lambda person: 1.0)
        return next(reversed(person.tickets))
