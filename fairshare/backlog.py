"""The bounds on waiting: how many, how large and how long, and who goes when one is passed."""

import math
from collections.abc import Callable, Iterator
from operator import attrgetter

from fairshare.holdings import Tally
from fairshare.ranking import Ranking
from fairshare.settings import Settings
from fairshare.tickets import Ticket


class Pile:
    """What an organisation, a team or a person has queued. Only a person's has tickets of its own."""

    __slots__ = ("parts", "requests", "size", "tickets")

    def __init__(self) -> None:
        self.requests = self.size = 0
        self.parts: dict[str, Pile] = {}
        self.tickets: dict[Ticket, None] = {}

    def add(self, ticket: Ticket, path: tuple[str, ...]) -> None:
        self.requests += 1
        self.size += ticket.size
        if not path:
            self.tickets[ticket] = None
            return
        if path[0] not in self.parts:
            self.parts[path[0]] = Pile()
        self.parts[path[0]].add(ticket, path[1:])

    def remove(self, ticket: Ticket, path: tuple[str, ...]) -> None:
        self.requests -= 1
        self.size -= ticket.size
        if not path:
            del self.tickets[ticket]
            return
        self.parts[path[0]].remove(ticket, path[1:])
        if not self.parts[path[0]].requests:
            del self.parts[path[0]]


class Backlog:
    """Everyone who waits."""

    def __init__(self) -> None:
        self.tickets: dict[Ticket, None] = {}
        self.slots: Tally[str] = Tally()
        self._new = Pile()
        # Those that have run before were admitted once, and are counted apart so that no flood sheds them.
        self._returned: dict[Ticket, None] = {}
        self._by_age: dict[bool, Ranking[Ticket]] = {False: Ranking(), True: Ranking()}

    def add(self, ticket: Ticket) -> None:
        self.tickets[ticket] = None
        self.slots.add(ticket.org, ticket.need.slots)
        self._by_age[ticket.batch].put(ticket, (ticket.queued_at, ticket.arrival))
        if ticket.attempts:
            self._returned[ticket] = None
        else:
            self._new.add(ticket, ticket.lineage[-1])

    def remove(self, ticket: Ticket) -> None:
        del self.tickets[ticket]
        self.slots.add(ticket.org, -ticket.need.slots)
        self._by_age[ticket.batch].discard(ticket)
        if ticket.attempts:
            del self._returned[ticket]
        else:
            self._new.remove(ticket, ticket.lineage[-1])

    def deadlines(self, settings: Settings) -> Iterator[tuple[float, Ticket]]:
        """The first of each class."""
        for batch, ranking in self._by_age.items():
            if ranking:
                _, ticket = ranking.first()
                timeout = settings.batch_queue_timeout if batch else settings.queue_timeout
                yield ticket.queued_at + timeout, ticket

    def expired(self, settings: Settings, now: float) -> Ticket | None:
        return next((ticket for deadline, ticket in self.deadlines(settings) if deadline <= now), None)

    def excess(self, settings: Settings) -> Ticket | None:
        """The next ticket to shed, while a bound is passed."""
        if self._new.size > settings.queue_bytes and (oversized := self._oversized(settings)):
            return oversized
        if self._new.requests > settings.queue_size:
            return self._newest_of_greediest(settings, attrgetter("requests"))
        if self._new.size > settings.queue_bytes:
            return self._newest_of_greediest(settings, attrgetter("size"))
        if len(self._returned) > settings.queue_size + settings.capacity * settings.overcommit:
            return next(reversed(self._returned))
        return None

    def _oversized(self, settings: Settings) -> Ticket | None:
        """The newest, if shedding all the others would still leave no room for it."""
        newest = next(reversed(self.tickets))
        return newest if newest.size > settings.queue_bytes and not newest.attempts else None

    def _newest_of_greediest(self, settings: Settings, amount: Callable[[Pile], int]) -> Ticket:
        def greediest(pile: Pile, due: Callable[[str], float]) -> Pile:
            def greed(name: str) -> tuple[float, int]:
                queued, share = amount(pile.parts[name]), due(name)
                return (queued / share if share else math.inf if queued else 0), queued

            # Of equals, the one who came last.
            return pile.parts[max(reversed(pile.parts), key=greed)]

        org = greediest(self._new, lambda org: float(settings.shares.get(org, 0)))
        person = greediest(greediest(org, settings.weight), lambda person: 1.0)
        return next(reversed(person.tickets))
