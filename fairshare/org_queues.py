"""The order of waiting tickets inside each organisation: by team, then by person, then by request.

An organisation has one sub-queue for each `SlotNeed`, that is, for each set of servers and kind of request.
If a sub-queue's first ticket cannot run then none of its tickets can, and the other sub-queues still may.
Each level of a sub-queue is kept sorted, so its first ticket is found without a search.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from fairshare.held_slots import HeldSlots
from fairshare.siblings import Siblings
from fairshare.sorted_items import SortedItems, SortKey
from fairshare.tickets import SlotNeed, Ticket, TreePath
from fairshare.turns import Turns


class Head(NamedTuple):
    ticket: Ticket
    team_key: SortKey
    person_key: SortKey


class SubQueue:
    def __init__(self, slots: int, siblings: Siblings, turns: Turns) -> None:
        self._slots, self._siblings, self._turns = slots, siblings, turns
        # The organisation's teams, and each team's people.
        self.children: dict[TreePath, SortedItems[TreePath]] = {}
        self._tickets: dict[TreePath, SortedItems[Ticket]] = {}

    def first(self, org: str, now: float) -> Head:
        team_key, team = self.first_child((org,), now)
        person_key, person = self.first_child(team, now)
        return Head(self._tickets[person].first()[1], team_key, person_key)

    def first_child(self, parent: TreePath, now: float) -> tuple[SortKey, TreePath]:
        # Standings rise while slots are held. A stale key is too low, so only the first needs checking.
        children = self.children[parent]
        while True:
            key, child = children.first()
            if (standing := self._siblings.standing(child, self._slots, now)) == key[0]:
                return key, child
            children.put(child, (standing, *key[1:]))

    def add(self, ticket: Ticket, now: float) -> None:
        person = ticket.paths[-1]
        if person not in self._tickets:
            self._tickets[person] = SortedItems()
        # A retried or restarted ticket goes ahead of its own person's tickets only. If it led the whole
        # organisation, one person's many reclaimed requests would all pass their colleagues' requests.
        self._tickets[person].put(ticket, (not ticket.attempts, ticket.arrival))
        self.reorder(ticket, now)

    def remove(self, ticket: Ticket, now: float) -> None:
        person = ticket.paths[-1]
        self._tickets[person].discard(ticket)
        if not self._tickets[person]:
            del self._tickets[person]
        self.reorder(ticket, now)

    def reorder(self, ticket: Ticket, now: float) -> None:
        org, team, person = ticket.paths
        tickets = self._tickets.get(person)
        self._place(person, team, tickets.first()[0] if tickets else None, now)
        people = self.children.get(team)
        self._place(team, org, people.first()[0] if people else None, now)

    def _place(self, child: TreePath, parent: TreePath, tie_break: SortKey | None, now: float) -> None:
        children = self.children.get(parent)
        if tie_break is not None:
            if children is None:
                children = self.children[parent] = SortedItems()
            standing = self._siblings.standing(child, self._slots, now)
            children.put(child, (standing, self._turns.last(child), *tie_break))
        elif children is not None:
            children.discard(child)
            if not children:
                del self.children[parent]


class OrgQueues:
    def __init__(self, held_slots: HeldSlots, siblings: Siblings, turns: Turns) -> None:
        self._held, self._siblings, self._turns = held_slots.by_path, siblings, turns
        self._sub_queues: dict[str, dict[SlotNeed, SubQueue]] = {}

    def orgs(self) -> Collection[str]:
        return self._sub_queues.keys()

    def heads(self, org: str, now: float) -> list[Ticket]:
        """The first ticket of each of the organisation's sub-queues, in the order of service."""
        firsts = [sub_queue.first(org, now) for sub_queue in self._sub_queues.get(org, {}).values()]
        if len(firsts) > 1:
            self._sort(firsts)
        return [head.ticket for head in firsts]

    def first_waiting(self, parent: TreePath, now: float) -> Iterator[TreePath]:
        """The teams of an organisation, or the people of a team, that lead a sub-queue."""
        for sub_queue in self._sub_queues.get(parent[0], {}).values():
            if parent in sub_queue.children:
                yield sub_queue.first_child(parent, now)[1]

    def add(self, ticket: Ticket, now: float) -> None:
        sub_queues = self._sub_queues.setdefault(ticket.org, {})
        if ticket.need not in sub_queues:
            sub_queues[ticket.need] = SubQueue(ticket.need.slots, self._siblings, self._turns)
        sub_queues[ticket.need].add(ticket, now)

    def remove(self, ticket: Ticket, now: float) -> None:
        sub_queues = self._sub_queues[ticket.org]
        sub_queues[ticket.need].remove(ticket, now)
        if not sub_queues[ticket.need].children:
            del sub_queues[ticket.need]
            if not sub_queues:
                del self._sub_queues[ticket.org]

    def reorder(self, ticket: Ticket, now: float) -> None:
        """Call this whenever the slots held by the ticket's team or person have changed."""
        if sub_queues := self._sub_queues.get(ticket.org):
            for sub_queue in sub_queues.values():
                sub_queue.reorder(ticket, now)

    def _sort(self, firsts: list[Head]) -> None:
        # A team's key depends on the width of the request, so it takes that of the person who goes first.
        firsts.sort(key=lambda head: (head.ticket.batch, head.person_key))
        team_keys = {head.ticket.team: head.team_key for head in reversed(firsts)}

        def order(head: Head) -> SortKey:
            ticket = head.ticket
            # A team that holds nothing takes its turn even with batch work, which therefore always moves.
            gives_way = ticket.batch and self._held[ticket.paths[1]] > 0
            return gives_way, not ticket.paused, team_keys[ticket.team]

        firsts.sort(key=order)
