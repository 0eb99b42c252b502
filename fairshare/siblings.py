"""The slot time that the teams of an organisation, and the people of a team, have had for their weight.

This is start-time fair queueing: whoever has had least goes next, and a newcomer starts level with those who
wait. Siblings are counted only while one of them waits, so a pool with room does no work here.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from heapq import nlargest

from fairshare.counts import Counts
from fairshare.held_slots import HeldSlots
from fairshare.tickets import Ticket, TreePath

# A slot counts as this much time from the moment it is taken, so that slots which come free together
# are spread over the siblings.
ADVANCE_SECONDS = 2.0
# In slot-seconds: how far a sibling can be ahead, and behind. Without the second bound, one that waits for a
# small model would save up time, and could then shut the others out of a large one.
MOST_AHEAD = 300.0
MOST_BEHIND = 40.0
REMEMBERED_IDLE = 1024
HANDOVER_LEADS = 256


@dataclass(slots=True)
class _Member:
    # Slot-seconds divided by weight, as of `counted_at`.
    served: float
    counted_at: float
    wait_began: float


@dataclass(slots=True)
class _Group:
    began: float
    # The most that any member had had when its turn came.
    front: float = 0.0
    # `front`, raised in steps. Each rise makes the queue sort again all who have fallen too far behind.
    mark: float = 0.0
    members: dict[TreePath, _Member] = field(default_factory=dict)
    forget_above: int = 2 * REMEMBERED_IDLE


class Siblings:
    def __init__(self, held_slots: HeldSlots, team_weight: Callable[[str], float]) -> None:
        self._held, self._team_weight = held_slots.by_path, team_weight
        self._waiting: Counts[TreePath] = Counts()
        # By parent.
        self._groups: dict[TreePath, _Group] = {}
        self._restored: dict[TreePath, float] = {}

    def weight(self, path: TreePath) -> float:
        return self._team_weight(path[1]) if len(path) == 2 else 1.0

    def standing(self, path: TreePath, slots: int, now: float) -> float:
        """The lowest goes next with a request for this many slots. It falls only when a slot is freed."""
        # Half of a wide request counts beforehand, so that its sender is as often behind as ahead.
        taken = self._held[path] + (slots - 1) / 2
        return self._member(path, now).served + ADVANCE_SECONDS * taken / self.weight(path)

    def is_ahead(self, path: TreePath, now: float) -> bool:
        return self._member(path, now).served > self._groups[path[:-1]].front

    def must_yield(self, path: TreePath, slots: int, rivals: Iterable[TreePath], now: float) -> bool:
        """Whether it has had more than its part, and one of these siblings goes before it."""
        if not self.is_ahead(path, now):
            return False
        own = self.standing(path, slots, now)
        return any(self.standing(rival, 1, now) < own for rival in rivals if rival != path)

    def wait_began(self, path: TreePath, now: float) -> float:
        """When it last took or freed a slot, or had to yield."""
        return self._member(path, now).wait_began

    def restart_wait(self, path: TreePath, now: float) -> None:
        self._member(path, now).wait_began = now

    def add_waiter(
        self, ticket: Ticket, first_waiting: Callable[[TreePath], Iterable[TreePath]], now: float
    ) -> None:
        for path in ticket.paths[1:]:
            parent = path[:-1]
            if (group := self._groups.get(parent)) is None:
                group = self._groups[parent] = _Group(now)
            if path in self._restored:
                group.members[path] = _Member(self._restored.pop(path), now, now)
            elif not (self._waiting[path] or self._held[path]):
                rivals = (self._member(rival, now).served for rival in first_waiting(parent))
                level = min(rivals, default=group.front)
                group.front = max(group.front, level)
                member = self._member(path, now)
                member.served = max(member.served, level)
            if len(group.members) > group.forget_above:
                self._forget_idle(group)
        for path in ticket.paths:
            self._waiting.add(path, 1)

    def remove_waiter(self, ticket: Ticket) -> None:
        for path in ticket.paths:
            self._waiting.add(path, -1)
            if not self._waiting[path]:
                self._groups.pop(path, None)

    def take_turn(self, ticket: Ticket, now: float) -> None:
        for path in ticket.paths[1:]:
            group = self._groups[path[:-1]]
            group.front = max(group.front, self._member(path, now).served)
            if (group.front - group.mark) * self.weight(path) >= MOST_BEHIND:
                group.mark = group.front

    def advance(self, ticket: Ticket, now: float) -> None:
        """Call this before the ticket takes or frees slots."""
        if self._groups:
            for path in ticket.paths[1:]:
                if path[:-1] in self._groups:
                    self.restart_wait(path, now)

    def leads(self, now: float) -> list[tuple[TreePath, float]]:
        """How far ahead of their siblings, or behind them, the waiting teams and people are."""
        leads = [
            (path, self._member(path, now).served - self._groups[path[:-1]].front)
            for path in self._waiting
            if len(path) > 1
        ]
        return nlargest(HANDOVER_LEADS, leads, key=lambda lead: abs(lead[1]))

    def restore(self, leads: Iterable[tuple[Sequence[str], float]]) -> None:
        """Each lead takes effect when its team or person next waits."""
        self._restored = {tuple(path): lead for path, lead in leads}

    def _member(self, path: TreePath, now: float) -> _Member:
        group, weight = self._groups[path[:-1]], self.weight(path)
        if (member := group.members.get(path)) is None:
            member = group.members[path] = _Member(0.0, group.began, group.began)
        served = member.served + self._held[path] * (now - member.counted_at) / weight
        member.served = max(group.mark - MOST_BEHIND / weight, min(group.front + MOST_AHEAD / weight, served))
        member.counted_at = now
        return member

    def _forget_idle(self, group: _Group) -> None:
        idle = [path for path in group.members if not (self._waiting[path] or self._held[path])]
        idle.sort(key=lambda path: group.members[path].served)
        for path in idle[:-REMEMBERED_IDLE]:
            del group.members[path]
        group.forget_above = len(group.members) + REMEMBERED_IDLE
