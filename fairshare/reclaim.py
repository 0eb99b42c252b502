"""When an owner has waited long enough, and on which server borrowers make way for it."""

import math
from collections import OrderedDict
from collections.abc import Iterator

from fairshare.holdings import Holdings
from fairshare.placement import Placement
from fairshare.settings import Settings
from fairshare.shares import Standing
from fairshare.tickets import Dispatch, Reclaim, Ticket
from fairshare.victims import Borrowers


class Reclaimer:
    def __init__(self, placement: Placement, holdings: Holdings) -> None:
        self._placement, self._holdings = placement, holdings
        self._queue, self._claims = placement.queue, placement.claims
        self._servers, self._shares = placement.servers, placement.shares
        self._borrowers = Borrowers(holdings)
        # Since when each organisation has had waiters while below its reservation.
        self.short_since: dict[str, float] = {}
        # Within-share streams with no first token, on servers that may be queueing them out of sight.
        self.silent_since: OrderedDict[Dispatch, float] = OrderedDict()

    def started(self, dispatch: Dispatch, now: float) -> None:
        if dispatch.borrowed:
            self._borrowers.add(dispatch)
        elif dispatch.ticket.streams and self._servers.is_unlimited(dispatch.server):
            self.silent_since[dispatch] = now

    def make_newest(self, dispatch: Dispatch) -> None:
        if dispatch.borrowed and dispatch not in self._borrowers.leaving:
            self._borrowers.remove(dispatch)
            self._borrowers.add(dispatch)

    def answer_began(self, dispatch: Dispatch) -> None:
        self.silent_since.pop(dispatch, None)
        if dispatch in self._borrowers.leaving:
            dispatch.ticket.reclaims -= 1
            self._claims.reopen(dispatch.server)
        self._borrowers.answer_began(dispatch)

    def ended(self, dispatch: Dispatch) -> None:
        if dispatch.borrowed:
            self._borrowers.remove(dispatch)
        else:
            self.silent_since.pop(dispatch, None)

    def watch(self, waiting: dict[str, int], now: float) -> None:
        reserved = self._shares.reserved
        self.short_since = {
            org: self.short_since.get(org, now)
            for org in waiting
            if self._holdings.of(org) < reserved.get(org, 0)
        }

    def next_due(self, settings: Settings, now: float) -> float:
        """An owner that is overdue already needs no timer: only an event can bring it a victim."""
        due = [since + settings.reclaim_after for since in self.short_since.values()]
        due += [self._shares.may_cross_at(org) for org in self.short_since]
        silent = next(iter(self.silent_since.values()), math.inf) + settings.reclaim_after
        return min([silent, *(time for time in due if time > now)])

    def for_waiter(self, settings: Settings, now: float) -> list[Reclaim] | None:
        """Covers one overdue waiter's claim. None if there is no such waiter, or nothing to take."""
        for ticket in self._overdue(settings, now):
            if plan := self._plan(ticket, settings):
                server, victims = plan
                (self._claims if ticket in self._claims else self._queue).remove(ticket)
                self._claims.add(ticket, server, covered=True)
                return self._evict(victims)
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
            if self._holdings.of(org) - silent < self._shares.reserved.get(org, 0):
                reclaims += self._evict(self._victims(stream.server, stream.slots, org, settings) or [])
        return reclaims

    def _overdue(self, settings: Settings, now: float) -> Iterator[Ticket]:
        orgs = [org for org, since in self.short_since.items() if since + settings.reclaim_after <= now]
        yield from [ticket for ticket in self._claims.open if ticket.org in orgs]
        for org in sorted(orgs, key=lambda org: self._placement.turn(org, Standing.OWED, now)):
            for ticket in self._queue.heads(org):
                if self._shares.standing(org, ticket.need.slots, now) <= Standing.OWED:
                    yield ticket

    def _plan(self, ticket: Ticket, settings: Settings) -> tuple[str, list[Dispatch]] | None:
        plans = []
        for server in filter(self._servers.is_up, ticket.need.servers):
            coming = self._servers.free(server) + self._borrowers.leaving_server[server]
            # Below zero after `max_active` was lowered: those slots must be freed too.
            spare = min(coming, max(0, coming - self._claims.ahead_of(ticket, server)))
            victims = self._victims(server, ticket.need.slots - spare, ticket.org, settings)
            if victims is not None:
                plans.append((server, victims))
        return min(plans, key=lambda plan: self._borrowers.harm(plan[1]), default=None)

    def _victims(self, server: str, slots: float, owner: str, settings: Settings) -> list[Dispatch] | None:
        return self._borrowers.victims(server, slots, owner, self._shares.reserved, settings.reclaim_streams)

    def _evict(self, victims: list[Dispatch]) -> list[Reclaim]:
        reclaims = [Reclaim(victim.ticket, self._borrowers.is_mid_answer(victim)) for victim in victims]
        for victim in victims:
            victim.ticket.reclaims += 1
            self._borrowers.evict(victim)
        return reclaims
