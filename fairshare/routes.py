"""Which server each conversation last ran on, and so has its prompt in the cache."""

from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import count, islice
from typing import TypeVar

from fairshare.counts import Counts
from fairshare.tickets import Ticket, TreePath

T = TypeVar("T")

# Past the first, a person loses their own oldest. Past the second, the organisation and team with most do.
ROUTES_PER_PERSON = 1024
REMEMBERED_ROUTES = 32_768
HANDOVER_ROUTES = 1024

# People, each with servers and the conversations on them.
Routed = Sequence[tuple[Sequence[str], dict[str, list[str]]]]


class Routes:
    def __init__(self) -> None:
        # By organisation, team, person and conversation. People and conversations have the latest last.
        self._orgs: dict[str, dict[str, OrderedDict[str, OrderedDict[str, str]]]] = {}
        self._by_org: Counts[str] = Counts()
        self._by_team: Counts[TreePath] = Counts()
        self._total = 0
        self._gains = count(1)
        self._last_gains: dict[str, int] = {}

    def __len__(self) -> int:
        return self._total

    def server_of(self, ticket: Ticket) -> str | None:
        people = self._orgs.get(ticket.org, {}).get(ticket.team)
        if not (people and (routes := people.get(ticket.person))):
            return None
        return next(filter(None, map(routes.get, ticket.conversation)), None)

    def last_gain(self, server: str) -> int:
        """Higher for a server that has more recently been given a conversation that it did not have."""
        return self._last_gains.get(server, 0)

    def keep_only(self, servers: Collection[str]) -> None:
        """A route to another server is left to grow old, since that server may come back."""
        self._last_gains = {name: self.last_gain(name) for name in servers}

    def note(self, ticket: Ticket, server: str) -> None:
        if self.server_of(ticket) != server:
            self._last_gains[server] = next(self._gains)
        self._remember(ticket.paths[-1], ticket.conversation[0], server)

    def latest(self) -> Routed:
        """Organisations, teams and people take turns, so that a sweep cannot fill the handover."""
        of_orgs = (
            _in_turn(self._newest_of(org, team) for team in teams) for org, teams in self._orgs.items()
        )
        routed: dict[TreePath, dict[str, list[str]]] = {}
        for path, conversation, server in islice(_in_turn(of_orgs), HANDOVER_ROUTES):
            routed.setdefault(path, {}).setdefault(server, []).append(conversation)
        return list(routed.items())

    def restore(self, routed: Routed) -> None:
        for path, servers in reversed(routed):
            for server, conversations in servers.items():
                for conversation in reversed(conversations):
                    self._remember(tuple(path), conversation, server)

    def _remember(self, path: TreePath, conversation: str, server: str) -> None:
        org, team, person = path
        people = self._orgs.setdefault(org, {}).setdefault(team, OrderedDict())
        routes = people.setdefault(person, OrderedDict())
        if conversation not in routes:
            self._count(org, team, 1)
        routes[conversation] = server
        routes.move_to_end(conversation)
        people.move_to_end(person)
        if len(routes) > ROUTES_PER_PERSON:
            self._drop_oldest(org, team, person)
        elif self._total > REMEMBERED_ROUTES:
            org = max(self._by_org, key=self._by_org.__getitem__)
            team = max(self._orgs[org], key=lambda name: self._by_team[org, name])
            self._drop_oldest(org, team, next(iter(self._orgs[org][team])))

    def _newest_of(self, org: str, team: str) -> Iterator[tuple[TreePath, str, str]]:
        def of_person(person: str) -> Iterator[tuple[TreePath, str, str]]:
            return (((org, team, person), *route) for route in reversed(people[person].items()))

        people = self._orgs[org][team]
        return _in_turn(map(of_person, reversed(people)))

    def _drop_oldest(self, org: str, team: str, person: str) -> None:
        teams = self._orgs[org]
        teams[team][person].popitem(last=False)
        self._count(org, team, -1)
        if not teams[team][person]:
            del teams[team][person]
        if not teams[team]:
            del teams[team]
        if not teams:
            del self._orgs[org]

    def _count(self, org: str, team: str, change: int) -> None:
        self._total += change
        self._by_org.add(org, change)
        self._by_team.add((org, team), change)


def _in_turn(sources: Iterable[Iterator[T]]) -> Iterator[T]:
    """One item from each, round after round. It opens no more sources than are read."""
    again: deque[Iterator[T]] = deque()
    unopened = iter(sources)
    while source := next(unopened, None) or (again.popleft() if again else None):
        for item in islice(source, 1):
            yield item
            again.append(source)
