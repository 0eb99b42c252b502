"""The order inside an organisation: team, then person, then request.

Tickets with the same need share a lane, so whether any of them can run is one question, and a
waiter that cannot run hides nobody who can. Within a lane, each level is ranked by its own standing
and then by its first waiter, so the next ticket is always at hand.
"""

from collections.abc import Callable, Collection

from fairshare.holdings import Holdings, Turns
from fairshare.ranking import Key, Ranking
from fairshare.tickets import Member, Need, Ticket


class Lane:
    def __init__(self, standing: Callable[[Member], Key]) -> None:
        self._standing = standing
        self.teams: Ranking[Member] = Ranking()
        self._people: dict[Member, Ranking[Member]] = {}
        self._tickets: dict[Member, Ranking[Ticket]] = {}

    def first(self) -> tuple[Key, Ticket]:
        key, team = self.teams.first()
        _, person = self._people[team].first()
        return key, self._tickets[person].first()[1]

    def add(self, ticket: Ticket) -> None:
        _, team, person = ticket.lineage
        if person not in self._tickets:
            self._tickets[person] = Ranking()
            self._people.setdefault(team, Ranking())
        # One that has run before leads its own person's requests only. Were it to lead the whole
        # organisation, a flood's reclaimed requests would all pass its colleagues.
        self._tickets[person].put(ticket, (not ticket.attempts, ticket.batch, ticket.arrival))
        self.rerank(team, person)

    def remove(self, ticket: Ticket) -> None:
        _, team, person = ticket.lineage
        self._tickets[person].discard(ticket)
        self.rerank(team, person)

    def rerank(self, team: Member, person: Member) -> None:
        if (people := self._people.get(team)) is None:
            return
        if tickets := self._tickets.get(person):
            people.put(person, self._standing(person) + tickets.first()[0])
        else:
            people.discard(person)
            self._tickets.pop(person, None)
        if people:
            self.teams.put(team, self._standing(team) + people.first()[0])
        else:
            self.teams.discard(team)
            del self._people[team]


class Queue:
    def __init__(self, holdings: Holdings, turns: Turns, weight: Callable[[str], float]) -> None:
        self._held, self._turns, self._weight = holdings.by_member, turns, weight
        self._lanes: dict[str, dict[Need, Lane]] = {}

    def orgs(self) -> Collection[str]:
        return self._lanes.keys()

    def heads(self, org: str) -> list[Ticket]:
        """The first ticket of each of its lanes, in the order in which it would serve them."""
        return [ticket for _, ticket in sorted(lane.first() for lane in self._lanes.get(org, {}).values())]

    def add(self, ticket: Ticket) -> None:
        lanes = self._lanes.setdefault(ticket.org, {})
        if ticket.need not in lanes:
            lanes[ticket.need] = Lane(self._standing)
        lanes[ticket.need].add(ticket)

    def remove(self, ticket: Ticket) -> None:
        lanes = self._lanes[ticket.org]
        lanes[ticket.need].remove(ticket)
        if not lanes[ticket.need].teams:
            del lanes[ticket.need]
            if not lanes:
                del self._lanes[ticket.org]

    def rerank(self, ticket: Ticket) -> None:
        """To be called whenever what its team or its person holds has changed."""
        if lanes := self._lanes.get(ticket.org):
            _, team, person = ticket.lineage
            for lane in lanes.values():
                lane.rerank(team, person)

    def _standing(self, member: Member) -> Key:
        weight = self._weight(member[1]) if len(member) == 2 else 1.0
        return self._held[member] / weight, self._turns.last(member)
