"""Decides for whom running attempts are stopped, and when. `victims.py` says which."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from fairshare.counts import Counts
from fairshare.held_slots import HeldSlots
from fairshare.kept_slots import KeptFor
from fairshare.placement import Placement
from fairshare.running import Attempt, Stage
from fairshare.shares import ShareStatus
from fairshare.tickets import Dispatch, Reclaim, ReclaimCause, Ticket, TreePath
from fairshare.victims import Rule, Victims

# Debts and turns shift as time passes, so the search for victims is repeated while anyone waits.
SEARCH_INTERVAL = 0.25
# For this long, a wide sibling that takes turns waits for requests to finish rather than restart them.
GATHER_SECONDS = 30.0


class Plan(NamedTuple):
    server: str
    victims: list[Attempt]


class Reclaimer:
    def __init__(self, placement: Placement, held_slots: HeldSlots) -> None:
        self._placement, self._held_slots, self._siblings = placement, held_slots, placement.siblings
        self._queue, self._kept, self._attempts = placement.queue, placement.kept, placement.attempts
        self._servers, self._shares = placement.servers, placement.shares
        # Organisation -> since when it has had waiting tickets while holding less than its quota.
        self._below_quota_since: dict[str, float] = {}
        # Owners' streams with no first token yet. A server with no limit may be queueing them.
        self.silent_since: OrderedDict[Dispatch, float] = OrderedDict()
        # A search reads every running attempt, which is too much for each arrival and each finish.
        self.search_at = math.inf

    def search_by(self, time: float) -> None:
        self.search_at = min(self.search_at, time)

    def queued(self, ticket: Ticket, now: float) -> None:
        at_once = self._attempts.batch_count and not ticket.batch
        self.search_by(now if at_once else now + min(SEARCH_INTERVAL, self._servers.settings.reclaim_after))

    def started(self, dispatch: Dispatch, now: float) -> None:
        if dispatch.ticket.streams and not dispatch.borrowed and self._servers.is_unlimited(dispatch.server):
            self.silent_since[dispatch] = now

    def call_off(self, attempt: Attempt) -> None:
        attempt.dispatch.ticket.reclaims -= 1
        self._attempts.set_stopping(attempt, False)
        self.search_at = -math.inf

    def track_waiting(self, now: float) -> None:
        quotas, held = self._shares.quotas, self._held_slots.by_org
        self._below_quota_since = {
            org: self._below_quota_since.get(org, now)
            for org in self._placement.waiters.slots
            if held[org] < quotas.get(org, 0)
        }

    def next_due(self) -> float:
        silent = next(iter(self.silent_since.values()), math.inf) + self._servers.settings.reclaim_after
        return min(silent, self.search_at)

    def for_waiter(self, now: float) -> list[Reclaim] | None:
        """Keeps slots for one waiting ticket, and frees them. None if there is none that it can help."""
        self.search_at = now + SEARCH_INTERVAL if self._placement.waiters.tickets else math.inf
        for ticket, is_owed in self._claimants(now):
            if found := self._find(ticket, is_owed, now):
                cause, plan = found
                if ticket in self._kept:
                    self._kept.remove(ticket)
                else:
                    self._queue.remove(ticket, now)
                self._kept.add(ticket, plan.server, KeptFor.RECLAIM)
                return self._stop(plan.victims, cause)
        return None

    def for_silent_streams(self, now: float) -> list[Reclaim]:
        reclaims = []
        while self.silent_since:
            stream, since = next(iter(self.silent_since.items()))
            if since + self._servers.settings.reclaim_after > now:
                break
            org = stream.ticket.org
            silent = sum(other.slots for other in self.silent_since if other.ticket.org == org)
            del self.silent_since[stream]
            if self._held_slots.of(org) - silent < self._shares.reserved.get(org, 0):
                search = self._search(stream.ticket, now)
                victims = search.choose(self._attempts.on(stream.server), stream.slots, search.of_another_org)
                reclaims += self._stop(victims or [], ReclaimCause.OWNER)
        return reclaims

    def for_moves(self, leaving: list[Attempt]) -> list[Reclaim]:
        """Moves as many of these attempts as other servers have room for."""
        promised: Counts[str] = Counts()
        moved = []
        # Those that are on their way already come first, since they need room too.
        for attempt in sorted(leaving, key=lambda attempt: not attempt.is_stopping):
            if attempt.stage is not Stage.PAUSABLE:
                continue
            need = self._servers.need(attempt.dispatch.ticket)
            if self._placement.lendable(need) - sum(promised.values()) < need.slots:
                continue
            for server in filter(self._servers.is_up, need.servers):
                if self._placement.room(server, is_owed=False) - promised[server] >= need.slots:
                    promised.add(server, need.slots)
                    moved.append(attempt)
                    break
        return self._stop([attempt for attempt in moved if not attempt.is_stopping], ReclaimCause.MOVE)

    def _claimants(self, now: float) -> Iterator[tuple[Ticket, bool]]:
        """The tickets whose turn is next, in the order of service, each with whether it is owed its slots."""
        kept = list(self._kept)
        yield from ((keep.ticket, True) for keep in kept if keep.kind is KeptFor.OWNER)
        claims = []
        for org in self._queue.orgs():
            for place, (ticket, stands_back) in enumerate(self._placement.in_turn(org, now)):
                status = self._shares.status(org, ticket.need.slots)
                is_owed = status is ShareStatus.OWED and not stands_back
                claims.append(((place, self._placement.order(ticket, status, now)), ticket, is_owed))
        yield from (claim[1:] for claim in sorted(claims, key=lambda claim: claim[0]))
        yield from ((keep.ticket, False) for keep in kept if keep.kind is KeptFor.BORROWER)

    def _find(self, ticket: Ticket, is_owed: bool, now: float) -> tuple[ReclaimCause, Plan] | None:
        search = self._search(ticket, now)
        is_batch_in_the_way = self._attempts.batch_count and not ticket.batch
        if is_batch_in_the_way and (plan := self._plan(search, search.of_batch_work, is_owed)):
            return ReclaimCause.BATCH, plan
        is_overdue = is_owed and self._has_waited(self._below_quota_since.get(ticket.org, math.inf), now)
        if is_overdue and (plan := self._plan(search, search.of_another_org, is_owed)):
            return ReclaimCause.OWNER, plan
        if starved := self._starved(ticket, now):
            rule = partial(search.of_a_sibling, starved, self._may_restart(ticket, starved, now))
            if plan := self._plan(search, rule, is_owed) or self._exchange(search, rule, now):
                return ReclaimCause.SIBLING, plan
        return None

    def _has_waited(self, since: float, now: float) -> bool:
        """Whether `reclaim_after` has passed. If it has not, there will be a search when it does."""
        if (due := since + self._servers.settings.reclaim_after) > now:
            self.search_by(due)
        return due <= now

    def _starved(self, ticket: Ticket, now: float) -> TreePath | None:
        """The ticket's team, or else its person, if that has held nothing for `reclaim_after` of its wait."""
        own = ticket.need.slots if ticket in self._kept else 0
        # Batch work that took a colleague's slot would have to give it back at once.
        for path in ticket.paths[1 : 2 if ticket.batch else 3]:
            if not self._held_slots.by_path[path] and self._kept.by_path[path] == own:
                rivals = self._queue.first_waiting(path[:-1], now)
                if not own and self._siblings.must_yield(path, rivals, now):
                    self._siblings.restart_wait(path, now, has_yielded=True)
                since = max(ticket.queued_at, self._siblings.wait_began(path, now))
                return path if self._has_waited(since, now) else None
        return None

    def _may_restart(self, ticket: Ticket, starved: TreePath, now: float) -> bool:
        """One that wants more than its part would otherwise throw work away at each of its turns."""
        takes_turns = ticket.need.slots > 1 and self._siblings.has_yielded(starved, now)
        return not takes_turns or now >= self._siblings.wait_began(starved, now) + GATHER_SECONDS

    def _plan(self, search: Victims, rule: Rule, is_owed: bool) -> Plan | None:
        """The server on which making room for the claimant does least harm, and the attempts to stop."""
        ticket, plans = search.claimant, []
        lendable = math.inf if is_owed else max(0, self._placement.lendable(ticket.need, count_kept=False))
        if lendable < ticket.need.slots and self._would_hold_on_to_reclaimable_slots(ticket):
            return None
        for server in filter(self._servers.is_up, ticket.need.servers):
            stopping, ahead = self._attempts.stopping_on_server[server], self._kept.ahead_of(ticket, server)
            soon_free = min(self._servers.free(server), lendable) + stopping
            # Negative if the server runs more than a lowered `max_active`; the excess must be freed too.
            spare = min(soon_free, max(0, soon_free - ahead))
            victims = search.choose(self._attempts.on(server), ticket.need.slots - spare, rule)
            # Slots that are coming free anyway go by turn, unless they are owed.
            if victims or (victims is not None and is_owed):
                plans.append(Plan(server, victims))
        return min(plans, key=lambda plan: search.harm(plan.victims), default=None)

    def _would_hold_on_to_reclaimable_slots(self, ticket: Ticket) -> bool:
        settings = self._servers.settings
        left = self._attempts.reclaimable_slots(settings) - ticket.need.slots
        return ticket.need.may_hold_on and left < settings.reclaimable_slots

    def _exchange(self, search: Victims, of_a_sibling: Rule, now: float) -> Plan | None:
        """Siblings give up slots on other servers, and other organisations as many on the claimant's."""
        need = search.claimant.need
        elsewhere = [
            attempt
            for attempt in reversed(self._attempts.by_ticket.values())
            if attempt.dispatch.server not in need.servers and self._servers.is_up(attempt.dispatch.server)
        ]
        if not (given := search.choose(elsewhere, need.slots, of_a_sibling)):
            return None
        freed = {attempt.dispatch.server for attempt in given}
        takers = {
            org
            for org in self._queue.orgs()
            if any(freed.intersection(head.need.servers) for head in self._queue.heads(org, now))
        }
        plan = self._plan(search, partial(search.in_exchange, takers), is_owed=False)
        return plan and Plan(plan.server, given + plan.victims)

    def _search(self, claimant: Ticket, now: float) -> Victims:
        settings = self._servers.settings
        return Victims(
            claimant, self._attempts, self._held_slots, self._shares, self._siblings, settings, now
        )

    def _stop(self, victims: list[Attempt], cause: ReclaimCause) -> list[Reclaim]:
        for victim in victims:
            victim.dispatch.ticket.reclaims += 1
            self._attempts.set_stopping(victim, True)
        return [Reclaim(victim.dispatch.ticket, victim.stage is Stage.ANSWERING, cause) for victim in victims]
