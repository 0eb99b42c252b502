"""The order of waiting tickets inside each organisation: by team, then by person, then by request.

An organisation has one sub-queue for each `SlotNeed`, that is, for each set of servers and number of slots.
If a sub-queue's first ticket cannot run then none of its tickets can, and the other sub-queues still may.
Each level of a sub-queue is kept sorted, so its first ticket is found without a search.
"""

from collections.abc import Callable, Collection

from fairshare.held_slots import HeldSlots
from fairshare.sorted_items import SortedItems, SortKey
from fairshare.tickets import SlotNeed, Ticket, TreePath
from fairshare.turns import Turns


class SubQueue:
    def __init__(self, sort_key: Callable[[TreePath], SortKey]) -> None:
        self._sort_key = sort_key
        self.teams: SortedItems[TreePath] = SortedItems()
        self._people: dict[TreePath, SortedItems[TreePath]] = {}
        self._tickets: dict[TreePath, SortedItems[Ticket]] = {}

    def first(self) -> tuple[SortKey, Ticket]:
        key, team = self.teams.first()
        _, person = self._people[team].first()
        return key, self._tickets[person].first()[1]

    def add(self, ticket: Ticket) -> None:
        _, team, person = ticket.paths
        if person not in self._tickets:
            self._tickets[person] = SortedItems()
            self._people.setdefault(team, SortedItems())
        # A retried or reclaimed ticket goes ahead of its own person's tickets only. If it led the whole
        # organisation, one person's many reclaimed requests would all pass their colleagues' requests.
        self._tickets[person].put(ticket, (not ticket.attempts, ticket.batch, ticket.arrival))
        self.reorder(team, person)

    def remove(self, ticket: Ticket) -> None:
        _, team, person = ticket.paths
        self._tickets[person].discard(ticket)
        self.reorder(team, person)

    def reorder(self, team: TreePath, person: TreePath) -> None:
        if (people := self._people.get(team)) is None:
            return
        if tickets := self._tickets.get(person):
            people.put(person, self._sort_key(person) + tickets.first()[0])
        else:
            people.discard(person)
            self._tickets.pop(person, None)
        if people:
            self.teams.put(team, self._sort_key(team) + people.first()[0])
        else:
            self.teams.discard(team)
            del self._people[team]


class OrgQueues:
    def __init__(self, held_slots: HeldSlots, turns: Turns, weight: Callable[[str], float]) -> None:
        self._held, self._turns, self._weight = held_slots.by_path, turns, weight
        self._sub_queues: dict[str, dict[SlotNeed, SubQueue]] = {}

    def orgs(self) -> Collection[str]:
        return self._sub_queues.keys()

    def heads(self, org: str) -> list[Ticket]:
        """The first ticket of each of the organisation's sub-queues, in the order of service."""
        return [
            ticket
            for _, ticket in sorted(sub_queue.first() for sub_queue in self._sub_queues.get(org, {}).values())
        ]

    def add(self, ticket: Ticket) -> None:
        sub_queues = self._sub_queues.setdefault(ticket.org, {})
        if ticket.need not in sub_queues:
            sub_queues[ticket.need] = SubQueue(self._sort_key)
        sub_queues[ticket.need].add(ticket)

    def remove(self, ticket: Ticket) -> None:
        sub_queues = self._sub_queues[ticket.org]
        sub_queues[ticket.need].remove(ticket)
        if not sub_queues[ticket.need].teams:
            del sub_queues[ticket.need]
            if not sub_queues:
                del self._sub_queues[ticket.org]

    def reorder(self, ticket: Ticket) -> None:
        """Call this whenever the slots held by the ticket's team or person have changed."""
        if sub_queues := self._sub_queues.get(ticket.org):
            _, team, person = ticket.paths
            for sub_queue in sub_queues.values():
                sub_queue.reorder(team, person)

    def _sort_key(self, path: TreePath) -> SortKey:
        weight = self._weight(path[1]) if len(path) == 2 else 1.0
        return self._held[path] / weight, self._turns.last(path)
