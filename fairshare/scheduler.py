"""One pool's admission queue. Import everything from here; docs/fair-share.md explains the rules.

The scheduler does nothing by itself. Each call takes `now`, in seconds on a clock that never goes
back, and returns decisions, which may concern any ticket. Carry them all out, in order:

    Dispatch  Send the request to `server` with `priority`. It holds its slots until `finish`.
    Reclaim   Cancel this running borrower, and once it has stopped call `requeue`; or `finish`, if
              `mid_answer` or if its client has left. Its slots then go to the owner that waited.
    Refusal   The ticket has left the queue: SHED (429), TIMEOUT (503), or NO_SERVER (503) because
              none of its servers is in service, whether on arrival or later.

After each call, arrange for `tick` to be called at `next_tick`. An early or needless tick is harmless.

A ticket's life:

    submit        It waits, or is dispatched or refused in the same call.
    answer_began  Call it before the first byte of the answer goes to the client. From then on only
                  `reclaim_streams` can reclaim it. If it comes after a Reclaim that was not carried
                  out, that reclaim is called off, and another victim is sought.
    finish        It stopped running or waiting, for whatever reason. `cancel` is the same call. Both
                  accept a ticket in any state, any number of times, so they belong in a `finally`.
    requeue       After a failed attempt or a reclaim: frees its slots and puts it ahead of its person's
                  other requests, with a fresh timeout, where no flood can shed it. Set `ticket.avoid`
                  first. `finish` and then `submit` of the same ticket does this in two steps.
    undo          Takes back a dispatch that was never carried out.

Servers are known by name and start UP. One on TRIAL runs a single request, marked `Dispatch.trial`,
and gets another when that one finishes; so report the verdict with `set_server_state` before `finish`.
Organisations and teams that the settings do not name have no share and weigh 1.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import count

from fairshare import priority
from fairshare.backlog import Backlog
from fairshare.claims import Claims
from fairshare.entitlement import SlotSeconds
from fairshare.holdings import Holdings, Turns
from fairshare.placement import Move, Placement
from fairshare.queue import Queue
from fairshare.reclaim import Reclaimer
from fairshare.servers import MAX_RECLAIMS, Servers, ServerState
from fairshare.settings import Settings
from fairshare.shares import Shares, Standing
from fairshare.snapshot import Snapshot, take_snapshot
from fairshare.tickets import Decision, Dispatch, Reason, Reclaim, Refusal, Ticket

__all__ = [
    "Decision",
    "Dispatch",
    "Reason",
    "Reclaim",
    "Refusal",
    "Scheduler",
    "ServerState",
    "Settings",
    "SlotSeconds",
    "Snapshot",
    "Ticket",
]


class Scheduler:
    def __init__(self, settings: Settings, now: float) -> None:
        self.settings = settings
        self.next_tick: float | None = None
        self._holdings, self._turns, self._claims = Holdings(), Turns(), Claims()
        self._servers = Servers(self._holdings)
        self._shares = Shares(self._holdings, self._claims, settings.half_life)
        # Every waiter is in the backlog, and either in the queue or among the claims.
        self._backlog = Backlog()
        self._queue = Queue(self._holdings, self._turns, lambda team: self.settings.weight(team))
        self._placement = Placement(self._queue, self._servers, self._shares, self._claims, self._turns)
        self._reclaimer = Reclaimer(self._placement, self._holdings)
        self._running: dict[Ticket, Dispatch] = {}
        self._turns_before: dict[Ticket, list[int]] = {}
        self._arrivals = count(1)
        self.reconfigure(settings, now)

    def submit(self, ticket: Ticket, now: float) -> list[Decision]:
        if ticket in self._running or ticket in self._backlog.tickets:
            raise ValueError("this ticket is waiting or running already")
        ticket.arrival = ticket.arrival or next(self._arrivals)
        ticket.need = self._servers.need(ticket)
        # One with no reservation can be reclaimed again and again, and must still come to an end.
        if ticket.reclaims <= MAX_RECLAIMS:
            ticket.queued_at = now
        if not ticket.need.servers:
            return [Refusal(ticket, Reason.NO_SERVER), *self.tick(now)]
        if not self._backlog.tickets and (move := self._placement.move(ticket, now)) and move.fits:
            return [self._start(move, now), *self.tick(now)]
        self._enqueue(ticket, now)
        return self.tick(now)

    def answer_began(self, ticket: Ticket, now: float) -> list[Decision]:
        if dispatch := self._running.get(ticket):
            self._reclaimer.answer_began(dispatch)
        return self.tick(now)

    def finish(self, ticket: Ticket, now: float) -> list[Decision]:
        self._withdraw(ticket, now)
        return self.tick(now)

    cancel = finish

    def requeue(self, ticket: Ticket, now: float) -> list[Decision]:
        self._withdraw(ticket, now)
        return self.submit(ticket, now)

    def undo(self, ticket: Ticket, now: float) -> None:
        """It waits again in its old place. Nothing is decided until the next call, which may pick it anew."""
        self._turns.restore(ticket, self._turns_before[ticket])
        self._stop(ticket, now)
        ticket.attempts -= 1
        ticket.need = self._servers.need(ticket)
        self._enqueue(ticket, now)
        self._set_timer(now)

    def tick(self, now: float) -> list[Decision]:
        decisions: list[Decision] = []
        if self._backlog.tickets:
            self._serve(decisions, now)
        elif self.next_tick is None and not self._reclaimer.silent_since:
            return decisions
        self._reclaimer.watch(self._backlog.slots, now)
        while (reclaims := self._reclaimer.for_waiter(self.settings, now)) is not None:
            decisions += reclaims
            # A claim that moved, or went ahead of another, may have let someone in.
            self._dispatch(decisions, now)
            self._reclaimer.watch(self._backlog.slots, now)
        decisions += self._reclaimer.for_silent_streams(self.settings, now)
        self._set_timer(now)
        return decisions

    def set_server_state(self, server: str, state: ServerState, now: float) -> list[Decision]:
        if self._servers.by_name[server].state is state:
            return []
        return self.reconfigure(self.settings, now, {server: state})

    def set_max_active(self, server: str, max_active: int | None, now: float) -> list[Decision]:
        """For a limit learnt from the server itself. It lasts until `reconfigure` brings other settings."""
        if self.settings.servers[server] == max_active:
            return []
        servers = {**self.settings.servers, server: max_active}
        return self.reconfigure(replace(self.settings, servers=servers), now)

    def reconfigure(
        self, settings: Settings, now: float, states: Mapping[str, ServerState] | None = None
    ) -> list[Decision]:
        """What runs goes on, even on a server that is gone. Those not in `states` keep their state."""
        before, self.settings = self.settings, settings
        reserved = self._shares.reserved
        self._servers.configure(settings, states or {})
        self._shares.configure(settings, self._servers.capacity, now)
        lapsed = {
            ticket
            for ticket, server in self._claims
            if not self._servers.is_up(server)
            or settings.servers[server] != before.servers[server]
            or self._shares.reserved.get(ticket.org, 0) < reserved.get(ticket.org, 0)
        }
        reweighed = settings.weights != before.weights
        refusals: list[Decision] = []
        for ticket in list(self._backlog.tickets):
            need = self._servers.need(ticket)
            if not need.servers:
                refusals.append(self._refuse(ticket, Reason.NO_SERVER, now))
            elif need != ticket.need or ticket in lapsed:
                self._dequeue(ticket, now)
                ticket.need = need
                self._enqueue(ticket, now)
            elif reweighed:
                self._queue.rerank(ticket)
        return refusals + self.tick(now)

    def charge(self, org: str, usage: float, now: float) -> None:
        """Adds to the decayed usage that ranks borrowers. Any unit will do, if it is always the same."""
        self._shares.charge(org, usage, now)

    def snapshot(self, now: float) -> Snapshot:
        running, waiters = self._running.values(), self._backlog.tickets
        return take_snapshot(
            self.settings, self._servers, self._shares, self._holdings, running, waiters, now
        )

    def drain_slot_seconds(self, now: float) -> dict[str, SlotSeconds]:
        """By organisation, since the last call. Those with nothing to report are left out."""
        return self._shares.entitlements.drain(now)

    def _serve(self, decisions: list[Decision], now: float) -> None:
        while ticket := self._backlog.expired(self.settings, now):
            decisions.append(self._refuse(ticket, Reason.TIMEOUT, now))
        self._dispatch(decisions, now)
        while ticket := self._backlog.excess(self.settings):
            had_claim = ticket in self._claims
            decisions.append(self._refuse(ticket, Reason.SHED, now))
            if had_claim:
                self._dispatch(decisions, now)

    def _dispatch(self, decisions: list[Decision], now: float) -> None:
        while move := self._placement.next_move(now):
            if move.fits:
                self._dequeue(move.ticket, now)
                decisions.append(self._start(move, now))
            else:
                self._queue.remove(move.ticket)
                self._claims.add(move.ticket, move.server, covered=False)

    def _set_timer(self, now: float) -> None:
        deadlines = (deadline for deadline, _ in self._backlog.deadlines(self.settings))
        due = min([self._reclaimer.next_due(self.settings, now), *deadlines])
        self.next_tick = None if due == math.inf else due

    def _refuse(self, ticket: Ticket, reason: Reason, now: float) -> Refusal:
        self._dequeue(ticket, now)
        return Refusal(ticket, reason)

    def _withdraw(self, ticket: Ticket, now: float) -> None:
        if ticket in self._running:
            self._stop(ticket, now)
        elif ticket in self._backlog.tickets:
            self._dequeue(ticket, now)

    def _enqueue(self, ticket: Ticket, now: float) -> None:
        self._backlog.add(ticket)
        self._queue.add(ticket)
        self._account(ticket.org, now)

    def _dequeue(self, ticket: Ticket, now: float) -> None:
        self._backlog.remove(ticket)
        (self._claims if ticket in self._claims else self._queue).remove(ticket)
        self._account(ticket.org, now)

    def _start(self, move: Move, now: float) -> Dispatch:
        ticket, server = move.ticket, self._servers.by_name[move.server]
        if borrowed := move.standing is Standing.BORROWING:
            number = priority.borrowing(self._shares.rank(ticket.org, now), ticket.batch)
        else:
            number = priority.within_share(ticket.batch)
        if trial := server.state is ServerState.TRIAL:
            server.trial = ticket
        dispatch = Dispatch(ticket, move.server, ticket.need.slots, number, borrowed, trial)
        ticket.attempts += 1
        self._run(dispatch, now)
        return dispatch

    def _run(self, dispatch: Dispatch, now: float) -> None:
        ticket = dispatch.ticket
        self._running[ticket] = dispatch
        self._turns_before[ticket] = self._turns.take(ticket)
        self._holdings.take(dispatch)
        self._reclaimer.started(dispatch, now)
        self._queue.rerank(ticket)
        self._account(ticket.org, now)

    def _stop(self, ticket: Ticket, now: float) -> None:
        dispatch = self._running.pop(ticket)
        del self._turns_before[ticket]
        if (server := self._servers.by_name.get(dispatch.server)) and server.trial is ticket:
            server.trial = None
        self._holdings.release(dispatch)
        self._reclaimer.ended(dispatch)
        self._queue.rerank(ticket)
        self._account(ticket.org, now)

    def _account(self, org: str, now: float) -> None:
        self._shares.entitlements.record(org, self._holdings.of(org), self._backlog.slots[org], now)
