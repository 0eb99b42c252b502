"""The order of waiting tickets inside each organisation: by team, then by person, then by request.

An organisation has one sub-queue for each `SlotNeed`, that is, for each set of servers and kind of request.
If a sub-queue's first ticket cannot run then none of its tickets can, and the other sub-queues still may.
Each level of a sub-queue is kept sorted, so its first ticket is found without a search. All sub-queues sort
teams and people alike, so whoever's turn it is leads every one in which they have a ticket.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fairshare.held_slots import HeldSlots
from fairshare.siblings import Siblings
from fairshare.sorted_items import SortedItems, SortKey
from fairshare.tickets import SlotNeed, Ticket, TreePath
from fairshare.turns import Turns

# Every decision reads every sub-queue, and each width has its own. So of a person's wide tickets that differ
# in nothing else, only the oldest few are in one.
WIDE_TICKETS_IN_VIEW = 4


class Head(NamedTuple):
    ticket: Ticket
    team_key: SortKey
    person_key: SortKey


@dataclass(slots=True)
class WideTickets:
    in_view: set[Ticket] = field(default_factory=set)
    later: dict[Ticket, None] = field(default_factory=dict)


class SubQueue:
    def __init__(self, siblings: Siblings, turns: Turns) -> None:
        self._siblings, self._turns = siblings, turns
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
            if (standing := self._siblings.standing(child, now)) == key[0]:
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
            children.put(child, (self._siblings.standing(child, now), self._turns.last(child), *tie_break))
        elif children is not None:
            children.discard(child)
            if not children:
                del self.children[parent]


class OrgQueues:
    def __init__(self, held_slots: HeldSlots, siblings: Siblings, turns: Turns) -> None:
        self._held, self._siblings, self._turns = held_slots.by_path, siblings, turns
        self._sub_queues: dict[str, dict[SlotNeed, SubQueue]] = {}
        self._wide: dict[tuple[TreePath, SlotNeed], WideTickets] = {}

    def orgs(self) -> Collection[str]:
        return self._sub_queues.keys()

    def heads(self, org: str, now: float) -> list[Ticket]:
        """The first ticket of each of the organisation's sub-queues, in the order of service."""
        firsts = [sub_queue.first(org, now) for sub_queue in self._sub_queues.get(org, {}).values()]
        if len(firsts) > 1:
            firsts.sort(key=self._order)
        return [head.ticket for head in firsts]

    def first_waiting(self, parent: TreePath, now: float) -> Iterator[TreePath]:
        """The teams of an organisation, or the people of a team, that lead a sub-queue."""
        for sub_queue in self._sub_queues.get(parent[0], {}).values():
            if parent in sub_queue.children:
                yield sub_queue.first_child(parent, now)[1]

    def add(self, ticket: Ticket, now: float) -> None:
        if ticket.need.slots > 1:
            wide = self._wide.setdefault(_apart_from_width(ticket), WideTickets())
            if sum(other.arrival < ticket.arrival for other in wide.in_view) >= WIDE_TICKETS_IN_VIEW:
                wide.later[ticket] = None
                return
            wide.in_view.add(ticket)
        sub_queues = self._sub_queues.setdefault(ticket.org, {})
        if ticket.need not in sub_queues:
            sub_queues[ticket.need] = SubQueue(self._siblings, self._turns)
        sub_queues[ticket.need].add(ticket, now)

    def remove(self, ticket: Ticket, now: float) -> None:
        if ticket.need.slots > 1:
            wide = self._wide[_apart_from_width(ticket)]
            if ticket in wide.later:
                del wide.later[ticket]
                return
            wide.in_view.remove(ticket)
            if wide.later and len(wide.in_view) < WIDE_TICKETS_IN_VIEW:
                del wide.later[oldest := next(iter(wide.later))]
                self.add(oldest, now)
            if not wide.in_view:
                del self._wide[_apart_from_width(ticket)]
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

    def _order(self, head: Head) -> SortKey:
        ticket = head.ticket
        # A team that holds nothing takes its turn even with batch work, which therefore always moves.
        gives_way = ticket.batch and self._held[ticket.paths[1]] > 0
        standing, last_turn, *_ = head.team_key
        return gives_way, not ticket.paused, standing, last_turn, ticket.batch, *head.person_key


def _apart_from_width(ticket: Ticket) -> tuple[TreePath, SlotNeed]:
    return ticket.paths[-1], ticket.need._replace(slots=0)
