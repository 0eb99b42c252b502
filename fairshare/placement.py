"""Chooses which waiting ticket goes next, and on which server. It changes nothing; the scheduler does."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fairshare.counts import Counts
from fairshare.kept_slots import KeptFor, KeptSlots
from fairshare.org_queues import OrgQueues
from fairshare.routes import Routes
from fairshare.running import RunningAttempts
from fairshare.servers import Servers
from fairshare.shares import Shares, ShareStatus
from fairshare.siblings import Siblings
from fairshare.sorted_items import SortKey
from fairshare.tickets import SlotNeed, Ticket, TreePath
from fairshare.turns import Turns
from fairshare.waiters import Waiters

# A conversation leaves its server once that has this many times its part of the load, plus these slots.
OVERLOAD_FACTOR, OVERLOAD_SLOTS = 1.25, 2


class Choice(NamedTuple):
    ticket: Ticket
    server: str
    # None if it can run. Otherwise it needs more slots than are free, and the server should keep them for it.
    keep: KeptFor | None = None
    # It has been paused for `max_pause`, and goes whoever's turn it is.
    out_of_turn: bool = False


@dataclass(frozen=True)
class Placement:
    queue: OrgQueues
    waiters: Waiters
    attempts: RunningAttempts
    servers: Servers
    shares: Shares
    siblings: Siblings
    kept: KeptSlots
    turns: Turns
    routes: Routes

    def next_choice(self, now: float, may_jump: bool) -> Choice | None:
        """Without `may_jump`, a ticket goes out of turn only if nobody else can use the slot."""
        if not self.servers.any_free():
            return None
        if choice := self._ready_with_kept_slots(KeptFor.OWNER):
            return choice
        if (overdue := self._paused_too_long(now)) and may_jump:
            return overdue
        bids = [bid for org in self.queue.orgs() if (bid := self._bid(org, now))]
        order, best = min(bids, key=lambda bid: bid[0], default=((), None))
        if best and order[0] is ShareStatus.OWED:
            return best
        return self._ready_with_kept_slots(KeptFor.BORROWER) or best or overdue

    def choice_for(self, ticket: Ticket, status: ShareStatus) -> Choice | None:
        """Where this ticket would go if it were its turn, or None if it would have to wait."""
        need, is_owed, may_start = ticket.need, status is ShareStatus.OWED, True
        borrows = status is ShareStatus.BORROWING
        if borrows and need.at_reclaim_limit and self._could_be_reclaimed_again(ticket):
            return None
        if borrows or (not is_owed and self._would_take_headroom(ticket)):
            if (lendable := self.lendable(need)) < 1:
                return None
            may_start = lendable >= need.slots
        if may_start and (server := self._with_room(ticket, is_owed)) is not None:
            return Choice(ticket, server)
        if need.slots == 1:
            return None
        candidates = [
            name
            for name in need.servers
            if self.servers.is_up(name)
            and self.room(name, is_owed) > 0
            and (is_owed or self._can_gather(ticket, name))
        ]
        if not candidates:
            return None
        server = max(candidates, key=lambda name: self.room(name, is_owed))
        return Choice(ticket, server, KeptFor.OWNER if is_owed else KeptFor.BORROWER)

    def in_turn(self, org: str, now: float) -> Iterator[tuple[Ticket, bool]]:
        """The organisation's first tickets, each with whether it stands back for those before it.

        They wait for another model, or for more slots. If this ticket took the last of the share whenever
        its own server had room, they would never be owed a slot.
        """
        earlier: defaultdict[TreePath, list[int]] = defaultdict(list)
        for ticket in self.queue.heads(org, now):
            if ticket.need.servers:
                ahead = self._slots_deferred_to(ticket, earlier, now) if earlier else 0
                yield ticket, ahead > 0 and self.shares.is_worth_saving(org, ahead + ticket.need.slots)
                for path in ticket.paths:
                    earlier[path].append(ticket.need.slots)

    def order(self, ticket: Ticket, status: ShareStatus, now: float) -> SortKey:
        """Sorts the tickets of different organisations: the lowest goes first."""
        org, shares = ticket.org, self.shares
        last_turn = self.turns.last(ticket.paths[0])
        if status is ShareStatus.OWED:
            return status, ticket.batch, shares.fullness(org, ticket.need.slots), last_turn
        if shares.is_being_repaid(org):
            return ShareStatus.BORROWING, ticket.batch, -1, shares.fullness(org, 1), last_turn
        beyond = shares.beyond_reservation(org)
        return ShareStatus.BORROWING, ticket.batch, shares.rank(org, now), beyond, last_turn

    def room(self, server: str, is_owed: bool) -> float:
        room = self.servers.free(server) - self.kept.on_server.get(server, 0)
        return room + self.kept.for_borrowers.get(server, 0) if is_owed else room

    def lendable(self, need: SlotNeed, count_kept: bool = True) -> float:
        """How many more slots the pool's own limits let a borrower with this need take."""
        servers, settings = self.servers, self.servers.settings
        if not (held := servers.held_in_service()) and not (count_kept and self.kept.by_ticket):
            # An empty pool takes anyone, or a request wider than the limit could never run.
            return math.inf
        limit: float = servers.borrowing_limit
        if count_kept and self.kept.by_ticket:
            limit -= sum(max(0, min(kept, servers.free(name))) for name, kept in self.kept.on_server.items())
        if need.may_hold_on:
            limit -= max(0, settings.reclaimable_slots - self.attempts.reclaimable_slots(settings))
        elif limit > held and not settings.headroom:
            # Where the limit protects nobody's slots, a wide request passes it rather than have slots idle.
            limit += need.slots - 1
        return limit - held

    def may_go_on_keeping(self, borrower: Ticket, server: str) -> bool:
        is_in_debt = self.shares.debts.of(borrower.org) > 0
        if is_in_debt and any(map(self.shares.is_being_repaid, self.waiters.slots)):
            return False
        return self._can_gather(borrower, server)

    def has_overtaken_a_sibling(self, ticket: Ticket, now: float) -> bool:
        """Whether its sender has, by what it runs already. To go on gathering would idle many slots."""
        return self.siblings.held(ticket.paths[-1]) >= ticket.need.slots and any(
            self.siblings.must_yield(path, self.queue.first_waiting(path[:-1], now), now)
            for path in ticket.paths[1:]
        )

    def runs_as_borrower(self, ticket: Ticket, status: ShareStatus) -> bool:
        if status is not ShareStatus.OWED:
            return status is ShareStatus.BORROWING
        # Past the capacity, the engine chooses by priority. A request that crosses its reservation would
        # then have more than its share, unseen, if it had an owner's.
        crosses = self.shares.beyond_reservation(ticket.org) + ticket.need.slots > 0
        return crosses and self.servers.held_in_service() >= self.servers.capacity

    def _can_gather(self, ticket: Ticket, server: str) -> bool:
        """Whether a wide borrower could ever fit there beside other owners, who refill their slots first."""
        obtainable = sum(
            attempt.dispatch.slots
            for attempt in self.attempts.on(server)
            if attempt.dispatch.borrowed or attempt.dispatch.ticket.org == ticket.org
        )
        free = min(self.servers.free(server), self.lendable(ticket.need, count_kept=False))
        return free + obtainable >= ticket.need.slots

    def _slots_deferred_to(self, ticket: Ticket, earlier: Mapping[TreePath, list[int]], now: float) -> int:
        """Those of its person's wider tickets, and of siblings that have had less.

        A newcomer defers to nobody, or a sibling that is stuck could keep it from its first slot.
        """
        wider = sum(slots for slots in earlier[ticket.paths[-1]] if slots > ticket.need.slots)
        ahead = [path for path in ticket.paths[1:] if self.siblings.is_ahead(path, now)]
        return wider + sum(sum(earlier[path[:-1]]) - sum(earlier[path]) for path in ahead)

    def _could_be_reclaimed_again(self, ticket: Ticket) -> bool:
        """False also with no reservation, since the ticket then has no slot of its own to wait for."""
        return 0 < self.shares.reserved.get(ticket.org, 0) <= self.shares.committed(ticket.org)

    def _would_take_headroom(self, ticket: Ticket) -> bool:
        return self.servers.settings.headroom > 0 and self.shares.beyond_reservation(ticket.org) >= 0

    def _bid(self, org: str, now: float) -> tuple[SortKey, Choice] | None:
        """The organisation's first ticket that can use a free slot, after its place in the order."""
        for ticket, stands_back in self.in_turn(org, now):
            status = self.shares.status(org, ticket.need.slots)
            if choice := self.choice_for(ticket, status):
                order = self.order(ticket, status, now)
                return (math.inf, *order) if stands_back else order, choice
        return None

    def _paused_too_long(self, now: float) -> Choice | None:
        if not self.waiters.paused:
            return None
        for ticket in self.waiters.paused_too_long(self.servers.settings, now):
            if (server := self._with_room(ticket, is_owed=True)) is not None:
                return Choice(ticket, server, out_of_turn=True)
        return None

    def _ready_with_kept_slots(self, last_kind: KeptFor) -> Choice | None:
        """The first ticket with kept slots that can now run, on their server or on another."""
        if not self.kept.by_ticket:
            return None
        ahead: Counts[str] = Counts()
        for ticket, server, kind in self.kept:
            if kind > last_kind:
                break
            need, is_owed = ticket.need, kind is not KeptFor.BORROWER
            if is_owed or self.lendable(need, count_kept=False) >= need.slots:
                if self.servers.free(server) - ahead[server] >= need.slots:
                    return Choice(ticket, server)
                if (other := self._with_room(ticket, is_owed)) is not None:
                    return Choice(ticket, other)
            ahead.add(server, need.slots)
        return None

    def _with_room(self, ticket: Ticket, is_owed: bool) -> str | None:
        """The one that has its prompt in the cache, or else the least loaded."""
        need = ticket.need
        roomy = [name for name in need.servers if self.room(name, is_owed) >= need.slots]
        if len(roomy) < 2:
            return roomy[0] if roomy else None
        if ticket.paused and ticket.last_server in roomy:
            return ticket.last_server
        if (home := self.routes.server_of(ticket)) in roomy and not self._is_overloaded(home, need):
            return home
        # Conversations that are between two turns add no load, so idle servers take new ones in turn.
        return min(roomy, key=lambda name: (self.servers.load(name), self.routes.last_gain(name)))

    def _is_overloaded(self, server: str, need: SlotNeed) -> bool:
        load, by_name = self.servers.load, self.servers.by_name
        held = sum(load(name) * by_name[name].size for name in need.servers)
        mean = held / sum(by_name[name].size for name in need.servers)
        return load(server) >= OVERLOAD_FACTOR * mean + OVERLOAD_SLOTS / by_name[server].size
