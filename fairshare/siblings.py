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
# A sibling can be ahead by the slots of its widest request for this long.
MOST_SECONDS_AHEAD = 300.0
# In slot-seconds. Without this bound, one that waits for a small model would save up time, and could then
# shut the others out of a large one.
MOST_BEHIND = 40.0
REMEMBERED_IDLE = 1024
HANDOVER_LEADS = 256


@dataclass(slots=True)
class _Member:
    # Slot-seconds divided by weight, as of `counted_at`.
    served: float
    counted_at: float
    wait_began: float
    has_yielded: bool = False
    last_width: int = 1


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
        self._held, self._widest, self._team_weight = held_slots.by_path, held_slots.widest, team_weight
        self._waiting: Counts[TreePath] = Counts()
        # By parent.
        self._groups: dict[TreePath, _Group] = {}
        self._restored: dict[TreePath, float] = {}

    def weight(self, path: TreePath) -> float:
        return self._team_weight(path[1]) if len(path) == 2 else 1.0

    def held(self, path: TreePath) -> int:
        return self._held[path]

    def standing(self, path: TreePath, now: float) -> float:
        """The lowest goes next. It falls only when a slot is taken or freed."""
        member = self._member(path, now)
        # Half of a wide request counts beforehand, so that its sender is as often behind as ahead. The last
        # request stands for the next, or a sender's narrow requests would always pass its wide ones.
        taken = self._held[path] + (member.last_width - 1) / 2
        return member.served + ADVANCE_SECONDS * taken / self.weight(path)

    def is_ahead(self, path: TreePath, now: float) -> bool:
        return self._member(path, now).served > self._groups[path[:-1]].front

    def must_yield(self, path: TreePath, rivals: Iterable[TreePath], now: float) -> bool:
        """Whether it has had more than its part, and one of these siblings goes before it."""
        if not self.is_ahead(path, now):
            return False
        own = self.standing(path, now)
        return any(self.standing(rival, now) < own for rival in rivals if rival != path)

    def wait_began(self, path: TreePath, now: float) -> float:
        """When it last took or freed a slot, or had to yield."""
        return self._member(path, now).wait_began

    def restart_wait(self, path: TreePath, now: float, has_yielded: bool = False) -> None:
        member = self._member(path, now)
        member.wait_began, member.has_yielded = now, has_yielded

    def has_yielded(self, path: TreePath, now: float) -> bool:
        """Whether it has had to wait for its turn since it came, or last took or freed a slot."""
        return self._member(path, now).has_yielded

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
                member.served, member.has_yielded = max(member.served, level), False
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
            group, member = self._groups[path[:-1]], self._member(path, now)
            group.front, member.last_width = max(group.front, member.served), ticket.need.slots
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
        most = max(member.served, group.front + MOST_SECONDS_AHEAD * self._widest.get(path, 1) / weight)
        member.served = max(group.mark - MOST_BEHIND / weight, min(most, served))
        member.counted_at = now
        return member

    def _forget_idle(self, group: _Group) -> None:
        idle = [path for path in group.members if not (self._waiting[path] or self._held[path])]
        idle.sort(key=lambda path: group.members[path].served)
        for path in idle[:-REMEMBERED_IDLE]:
            del group.members[path]
        group.forget_above = len(group.members) + REMEMBERED_IDLE
