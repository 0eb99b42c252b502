"""Decides when an owner has waited long enough, and makes room for it. `borrowers.py` picks the victims."""

import math
from collections import OrderedDict
from collections.abc import Iterator

from fairshare.borrowers import Borrowers
from fairshare.held_slots import HeldSlots
from fairshare.placement import Placement
from fairshare.settings import Settings
from fairshare.shares import ShareStatus
from fairshare.tickets import Dispatch, Reclaim, Ticket


class Reclaimer:
    def __init__(self, placement: Placement, held_slots: HeldSlots) -> None:
        self._placement, self._held_slots = placement, held_slots
        self._queue, self._kept = placement.queue, placement.kept
        self._servers, self._shares = placement.servers, placement.shares
        self._borrowers = Borrowers(held_slots)
        # Organisation -> since when it has had waiting tickets while holding less than its reservation.
        self.below_reservation_since: dict[str, float] = {}
        # Owners' streams with no first token yet. A server with no `max_active` may be queueing them.
        self.silent_since: OrderedDict[Dispatch, float] = OrderedDict()

    def started(self, dispatch: Dispatch, now: float) -> None:
        if dispatch.borrowed:
            self._borrowers.add(dispatch)
        elif dispatch.ticket.streams and self._servers.is_unlimited(dispatch.server):
            self.silent_since[dispatch] = now

    def answer_began(self, dispatch: Dispatch, pausable: bool) -> None:
        self.silent_since.pop(dispatch, None)
        if dispatch in self._borrowers.stopping:
            dispatch.ticket.reclaims -= 1
            self._kept.forget_reclaims(dispatch.server)
        self._borrowers.answer_began(dispatch, pausable)

    def ended(self, dispatch: Dispatch) -> None:
        if dispatch.borrowed:
            self._borrowers.remove(dispatch)
        else:
            self.silent_since.pop(dispatch, None)

    def track_waiting(self, waiting: dict[str, int], now: float) -> None:
        reserved = self._shares.reserved
        self.below_reservation_since = {
            org: self.below_reservation_since.get(org, now)
            for org in waiting
            if self._held_slots.of(org) < reserved.get(org, 0)
        }

    def next_due(self, settings: Settings, now: float) -> float:
        """When a reclaim may next be due. Times already past are left out: those owners await an event."""
        due = [since + settings.reclaim_after for since in self.below_reservation_since.values()]
        due += [self._shares.may_cross_at(org) for org in self.below_reservation_since]
        silent = next(iter(self.silent_since.values()), math.inf) + settings.reclaim_after
        return min([silent, *(time for time in due if time > now)])

    def for_waiter(self, settings: Settings, now: float) -> list[Reclaim] | None:
        """Reclaims for one ticket that has waited `reclaim_after`. None if there is none that it can help."""
        for ticket in self._overdue(settings, now):
            if plan := self._plan(ticket, settings):
                server, victims = plan
                (self._kept if ticket in self._kept else self._queue).remove(ticket)
                self._kept.add(ticket, server, with_reclaim=True)
                return self._reclaim(victims)
        return None

    def for_silent_streams(self, settings: Settings, now: float) -> list[Reclaim]:
        reclaims = []
        while self.silent_since:
            stream, since = next(iter(self.silent_since.items()))
            if since + settings.reclaim_after > now:
                break
            org = stream.ticket.org
            silent = sum(other.slots for other in self.silent_since if other.ticket.org == org)
            del self.silent_since[stream]
            if self._held_slots.of(org) - silent < self._shares.reserved.get(org, 0):
                reclaims += self._reclaim(self._victims(stream.server, stream.slots, org, settings) or [])
        return reclaims

    def _overdue(self, settings: Settings, now: float) -> Iterator[Ticket]:
        orgs = [
            org
            for org, since in self.below_reservation_since.items()
            if since + settings.reclaim_after <= now
        ]
        yield from [ticket for ticket in self._kept.without_reclaim if ticket.org in orgs]
        for org in sorted(orgs, key=lambda org: self._placement.org_order(org, ShareStatus.OWED, now)):
            for ticket in self._queue.heads(org):
                if self._shares.status(org, ticket.need.slots, now) <= ShareStatus.OWED:
                    yield ticket

    def _plan(self, ticket: Ticket, settings: Settings) -> tuple[str, list[Dispatch]] | None:
        """The server on which making room for this ticket does least harm, and the borrowers to stop."""
        plans = []
        for server in filter(self._servers.is_up, ticket.need.servers):
            soon_free = self._servers.free(server) + self._borrowers.stopping_on_server[server]
            # Negative if the server runs more than a lowered `max_active`; the excess must be freed too.
            spare = min(soon_free, max(0, soon_free - self._kept.ahead_of(ticket, server)))
            victims = self._victims(server, ticket.need.slots - spare, ticket.org, settings)
            if victims is not None:
                plans.append((server, victims))
        return min(plans, key=lambda plan: self._borrowers.harm(plan[1]), default=None)

    def _victims(self, server: str, slots: float, owner: str, settings: Settings) -> list[Dispatch] | None:
        return self._borrowers.victims(server, slots, owner, self._shares.reserved, settings.reclaim_streams)

    def _reclaim(self, victims: list[Dispatch]) -> list[Reclaim]:
        reclaims = [Reclaim(victim.ticket, self._borrowers.is_mid_answer(victim)) for victim in victims]
        for victim in victims:
            victim.ticket.reclaims += 1
            self._borrowers.mark_stopping(victim)
        return reclaims
