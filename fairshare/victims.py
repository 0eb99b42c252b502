"""Which running attempts may be stopped for one waiting ticket, and which of them cost least."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fairshare.counts import Counts
from fairshare.held_slots import HeldSlots
from fairshare.running import Attempt, RunningAttempts, Stage
from fairshare.settings import Settings
from fairshare.shares import Shares
from fairshare.siblings import Siblings
from fairshare.sorted_items import SortKey
from fairshare.tickets import Ticket, TreePath

# The slots that an organisation, team or person would have left without a victim and those chosen before it.
Left = Callable[[TreePath], int]
# None if the attempt may not be stopped. Otherwise a key that comes before its cost: the lowest goes first.
Rule = Callable[[Attempt, Left], SortKey | None]


@dataclass(frozen=True)
class Victims:
    """One search. The methods that take an attempt are its rules."""

    claimant: Ticket
    attempts: RunningAttempts
    held_slots: HeldSlots
    shares: Shares
    siblings: Siblings
    settings: Settings
    now: float

    def choose(self, candidates: Iterable[Attempt], slots: float, rule: Rule) -> list[Attempt] | None:
        """Attempts that together free this many slots, or None if there are not enough."""
        if slots <= 0:
            return []
        chosen: list[Attempt] = []
        taken = Counts(self.attempts.stopping_by_path)
        remaining = [
            one for one in candidates if not one.is_stopping and self._ask(rule, one, taken) is not None
        ]
        remaining.sort(key=self._cost)
        # A search that fails is repeated while its ticket waits, so it must fail in one pass.
        if self._most_freed(remaining, rule) < slots:
            return None
        while slots > 0:
            places = {one: place for one in remaining if (place := self._ask(rule, one, taken)) is not None}
            if not places:
                return None
            victim = min(places, key=places.__getitem__)
            remaining = [attempt for attempt in places if attempt is not victim]
            chosen.append(victim)
            slots -= _take(victim, taken)
        # A victim with several slots may free so many that some chosen before it can be spared.
        for victim in chosen[::-1]:
            if slots + victim.dispatch.slots <= 0:
                chosen.remove(victim)
                slots += victim.dispatch.slots
        return chosen

    def harm(self, victims: list[Attempt]) -> SortKey:
        """Sorts sets of victims, the cheapest first."""
        return tuple(map(sum, zip(*map(self._cost, victims), strict=True)))

    def of_another_org(self, attempt: Attempt, left: Left) -> SortKey | None:
        can_stop = attempt.can_give_way(self.settings) or attempt.can_be_cut(self.settings)
        return () if can_stop and self._leaves_its_share(attempt, left) else None

    def of_batch_work(self, attempt: Attempt, left: Left) -> SortKey | None:
        ticket = attempt.dispatch.ticket
        if not (ticket.batch and attempt.can_give_way(self.settings)):
            return None
        if ticket.org != self.claimant.org:
            return () if self._leaves_its_share(attempt, left) else None
        return () if ticket.team == self.claimant.team or left(ticket.paths[1]) > 0 else None

    def of_a_sibling(
        self, claimant: TreePath, may_restart: bool, attempt: Attempt, left: Left
    ) -> SortKey | None:
        paths, siblings = attempt.dispatch.ticket.paths, self.siblings
        sibling = paths[len(claimant) - 1]
        if sibling[:-1] != claimant[:-1] or left(sibling) < 1 or not attempt.can_give_way(self.settings):
            return None
        if not (may_restart or attempt.stage is Stage.PAUSABLE):
            return None
        # Otherwise one whose part is less than its requests need would take more than that part.
        if siblings.must_yield(claimant, [sibling], self.now):
            return None
        # A person who lost their last slot would soon take one from a colleague.
        return -(left(sibling) + attempt.dispatch.slots) / siblings.weight(sibling), left(paths[2]) < 1

    def in_exchange(self, takers: set[str], attempt: Attempt, left: Left) -> SortKey | None:
        """`takers` are the organisations that wait for the slots which the claimant's siblings give up."""
        org = attempt.dispatch.ticket.org
        is_spare = self._leaves_its_share(attempt, left) or (org in takers and org != self.claimant.org)
        return () if is_spare and attempt.can_give_way(self.settings) else None

    def _ask(self, rule: Rule, attempt: Attempt, taken: Counts[TreePath]) -> SortKey | None:
        return rule(attempt, lambda path: self.held_slots.under(path) - taken[path] - attempt.dispatch.slots)

    def _most_freed(self, candidates: list[Attempt], rule: Rule) -> int:
        taken = Counts(self.attempts.stopping_by_path)
        return sum(_take(one, taken) for one in candidates if self._ask(rule, one, taken) is not None)

    def _leaves_its_share(self, attempt: Attempt, left: Left) -> bool:
        ticket = attempt.dispatch.ticket
        keeps: float = self.shares.reserved.get(ticket.org, 0)
        if not attempt.dispatch.borrowed:
            # It may be its organisation's turn at a part of a slot.
            keeps = max(keeps, self.shares.quotas.get(ticket.org, 0))
        if attempt.stage is Stage.PAUSABLE and self._has_earned_a_part_of_a_slot():
            # That part was rounded into another's reservation, so nobody else may have it to give.
            keeps = min(keeps, max(1, math.floor(self.shares.quotas.get(ticket.org, 0))))
        return ticket.org != self.claimant.org and left(ticket.paths[0]) >= keeps

    def _has_earned_a_part_of_a_slot(self) -> bool:
        org, shares = self.claimant.org, self.shares
        if shares.reserved.get(org) or shares.committed(org):
            return False
        return -shares.debts.of(org) > shares.quotas.get(org, math.inf) * self.settings.reclaim_after

    def _cost(self, attempt: Attempt) -> tuple[bool, bool, bool, float, float]:
        dispatch, is_cut = attempt.dispatch, attempt.stage is Stage.ANSWERING
        ticket = dispatch.ticket
        return is_cut, not ticket.batch, not dispatch.borrowed, ticket.paused_seconds, attempt.loss(self.now)


def _take(victim: Attempt, taken: Counts[TreePath]) -> int:
    for path in victim.dispatch.ticket.paths:
        taken.add(path, victim.dispatch.slots)
    return victim.dispatch.slots
