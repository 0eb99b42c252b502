"""Every ticket that is waiting, and which to refuse when there are too many or one has waited too long."""

import math
from collections.abc import Callable, Iterator
from operator import attrgetter

from fairshare.counts import Counts
from fairshare.settings import Settings
from fairshare.sorted_items import SortedItems
from fairshare.tickets import Reason, Ticket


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
        # Paused tickets are never shed. Each has the time since which its servers have been the same.
        self.paused: dict[Ticket, float] = {}
        self._by_age: dict[bool, SortedItems[Ticket]] = {False: SortedItems(), True: SortedItems()}

    def add(self, ticket: Ticket, now: float) -> None:
        self.tickets[ticket] = None
        self.slots.add(ticket.org, ticket.need.slots)
        if ticket.paused:
            self.paused[ticket] = now
            return
        self._by_age[ticket.batch].put(ticket, (ticket.queued_at, ticket.arrival))
        # A batch bounds its own waiting lines, which must not crowd out its sender's other requests.
        if ticket.is_line:
            return
        if ticket.attempts:
            self._requeued[ticket] = None
        else:
            self._new.add(ticket, ticket.paths[-1])

    def remove(self, ticket: Ticket) -> None:
        del self.tickets[ticket]
        self.slots.add(ticket.org, -ticket.need.slots)
        if self.paused.pop(ticket, None) is not None:
            return
        self._by_age[ticket.batch].discard(ticket)
        if ticket.is_line:
            return
        if ticket.attempts:
            del self._requeued[ticket]
        else:
            self._new.remove(ticket, ticket.paths[-1])

    def deadlines(self, settings: Settings) -> Iterator[tuple[float, Ticket, Reason]]:
        """Of the interactive and the batch ticket that will time out first, and of each paused one."""
        for batch, by_age in self._by_age.items():
            if by_age:
                _, ticket = by_age.first()
                yield ticket.queued_at + settings.timeout(batch), ticket, Reason.TIMEOUT
        for ticket, since in self.paused.items():
            yield ticket.queued_at + ticket.longest_wait(settings), ticket, Reason.TIMEOUT
            if not ticket.need.servers:
                yield since + settings.max_pause, ticket, Reason.NO_SERVER

    def expired(self, settings: Settings, now: float) -> tuple[Ticket, Reason] | None:
        due = ((ticket, reason) for deadline, ticket, reason in self.deadlines(settings) if deadline <= now)
        return next(due, None)

    def paused_too_long(self, settings: Settings, now: float) -> list[Ticket]:
        """Those whose pauses add up to `max_pause`, the longest first."""
        streams = (ticket for ticket in self.paused if not ticket.is_line)
        totals = {ticket: ticket.paused_seconds + now - ticket.queued_at for ticket in streams}
        overdue = [ticket for ticket, total in totals.items() if total >= settings.max_pause]
        return sorted(overdue, key=totals.__getitem__, reverse=True)

    def excess(self, settings: Settings) -> Ticket | None:
        """The next ticket to refuse because the queue is too full, or None if it is within its bounds."""
        if self._new.size > settings.queue_bytes and (oversized := self._oversized(settings)):
            return oversized
        if self._new.requests > settings.queue_size:
            return self._newest_of_heaviest(settings, attrgetter("requests"))
        if self._new.size > settings.queue_bytes:
            return self._newest_of_heaviest(settings, attrgetter("size"))
        if len(self._requeued) > settings.queue_size + settings.capacity * settings.lending_factor:
            return next(reversed(self._requeued))
        return None

    def _oversized(self, settings: Settings) -> Ticket | None:
        """The newest ticket, if it is larger than `queue_bytes` by itself."""
        newest = next(reversed(self.tickets))
        is_counted = not (newest.attempts or newest.is_line)
        return newest if is_counted and newest.size > settings.queue_bytes else None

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
