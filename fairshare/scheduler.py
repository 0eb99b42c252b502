"""One pool's admission queue. docs/explanation/fair-share.md explains the rules.

The scheduler does nothing by itself. Each call takes `now`, in seconds on a clock that never goes
back, and returns decisions, which may concern any ticket. Carry them all out, in order:

    Dispatch  Send the request to `server` with `priority`. It holds its slots until `finish`.
    Reclaim   Stop this attempt, and once it has stopped call `requeue`, with `ticket.paused` set if it
              keeps its progress; or `finish`, if `cuts_stream` or if its client has left. Its slots then
              go to the ticket that they were freed for.
    Refusal   The ticket has left the queue: SHED (429), TIMEOUT (503), or NO_SERVER (503) because
              none of its servers is in service, on arrival or later; for a paused ticket, for `max_pause`.

After each call, arrange for `tick` to be called at `next_tick`. An early or needless tick is harmless.

A ticket's life:

    submit        It waits, or is dispatched or refused in the same call.
    answer_began  Call it before the first byte of the answer goes to the client, and again if the attempt
                  stops being pausable. Unless it is pausable, only `reclaim_streams` can reclaim it from
                  then on. If it comes after a Reclaim that was not carried out, that reclaim is called
                  off, and a victim is sought afresh.
    prompt_was_read
                  The engine has taken in the attempt's prompt. Only an engine with no cache salt needs this.
    finish        It stopped running or waiting, for whatever reason. This call accepts a ticket in
                  any state, any number of times, so it belongs in a `finally`.
    requeue       After a failed attempt or a reclaim: frees its slots and puts it ahead of its person's
                  other requests, with a fresh timeout; new requests cannot push it out. Set
                  `ticket.avoid` first. `finish` and then `submit` does the same in two steps.

The `note_` methods take what happened on other replicas, and decide nothing. Call `tick` after them.

Servers are known by name and start UP. One on TRIAL runs a single request, marked `Dispatch.trial`,
and gets another when that one finishes; so report how it went with `reconfigure` before `finish`.
Organisations and teams that the settings do not name have no share and weigh 1.
"""

import math
from collections.abc import Mapping
from itertools import count

from fairshare import priority
from fairshare.engine_slots import EngineSlots
from fairshare.handover import Handover
from fairshare.held_slots import HeldSlots
from fairshare.kept_slots import KeptFor, KeptSlots
from fairshare.org_queues import OrgQueues
from fairshare.placement import Choice, Placement
from fairshare.reclaim import Reclaimer
from fairshare.routes import Routes
from fairshare.running import Attempt, RunningAttempts, Stage
from fairshare.servers import Servers, ServerState
from fairshare.settings import Settings
from fairshare.shares import Shares, ShareStatus
from fairshare.siblings import Siblings
from fairshare.slot_time import SlotSeconds
from fairshare.snapshot import Snapshot, take_snapshot
from fairshare.tickets import Decision, Dispatch, Reason, Refusal, Ticket
from fairshare.turns import Turns
from fairshare.wait_causes import cause_of_wait
from fairshare.waiters import Waiters


class Scheduler:
    def __init__(self, settings: Settings, now: float) -> None:
        self.settings = settings
        self.next_tick: float | None = None
        self._held_slots, self._turns, self._kept = HeldSlots(), Turns(), KeptSlots()
        self._servers, self._attempts = Servers(self._held_slots), RunningAttempts()
        # Every waiting ticket is in `_waiters`, and also in either `_queue` or `_kept`.
        self._waiters = Waiters()
        self._shares = Shares(self._held_slots, self._kept, self._waiters.slots, settings.half_life)
        self._siblings = Siblings(self._held_slots, lambda team: self.settings.weight(team))
        self._queue = OrgQueues(self._held_slots, self._siblings, self._turns)
        self._routes, self._engine_slots = Routes(), EngineSlots()
        self._placement = Placement(
            self._queue,
            self._waiters,
            self._attempts,
            self._servers,
            self._shares,
            self._siblings,
            self._kept,
            self._turns,
            self._routes,
        )
        self._reclaimer = Reclaimer(self._placement, self._held_slots)
        self._running = self._attempts.by_ticket
        # The attempts on servers that are draining or gone.
        self._leaving: dict[Ticket, Attempt] = {}
        self._just_queued: list[Ticket] = []
        # The servers on which a reclaim has been called off since the last search for victims.
        self._doubtful_servers: set[str] = set()
        self._last_went_out_of_turn = False
        self._arrivals = count(1)
        self.reconfigure(settings, now)

    def submit(self, ticket: Ticket, now: float) -> list[Decision]:
        if not self._receive(ticket, now):
            return [Refusal(ticket, Reason.NO_SERVER), *self.tick(now)]
        if not self._waiters.tickets:
            status = self._shares.status(ticket.org, ticket.need.slots)
            if (choice := self._placement.choice_for(ticket, status)) and choice.keep is None:
                return self._start(choice, status, now) + self.tick(now)
        self._enqueue(ticket, now)
        return self.tick(now)

    def answer_began(self, ticket: Ticket, now: float, pausable: bool = False) -> list[Decision]:
        self.note_answer(ticket, pausable)
        return self.tick(now)

    def prompt_was_read(self, ticket: Ticket, now: float) -> list[Decision]:
        self.note_prompt_read(ticket)
        return self.tick(now)

    def finish(self, ticket: Ticket, now: float) -> list[Decision]:
        self.note_gone(ticket, now)
        return self.tick(now)

    def requeue(self, ticket: Ticket, now: float) -> list[Decision]:
        self.note_gone(ticket, now)
        return self.submit(ticket, now)

    def note_waiting(self, ticket: Ticket, now: float) -> bool:
        """Says whether it could be queued, which needs a server in service unless it is paused."""
        if can_wait := self._receive(ticket, now):
            self._enqueue(ticket, now)
        return can_wait

    def note_running(self, dispatch: Dispatch, now: float) -> None:
        ticket = dispatch.ticket
        attempt = Attempt(dispatch, now, self._stage(True) if ticket.paused else Stage.UNANSWERED)
        self._attempts.add(attempt)
        ticket.last_server = dispatch.server
        # One failure does not move a conversation, whose earlier turns its own server still has.
        if ticket.conversation and not ticket.avoid and len(ticket.servers) > 1:
            self._routes.note(ticket, dispatch.server)
        self._engine_slots.started(dispatch, now)
        if self._servers.is_leaving(dispatch.server):
            self._leaving[ticket] = attempt
        server = self._servers.by_name.get(dispatch.server)
        if dispatch.trial and server and server.state is ServerState.TRIAL:
            server.trial = ticket
        self._shares.debts.advance(now)
        self._siblings.advance(ticket, now)
        self._held_slots.take(dispatch)
        self._reclaimer.started(dispatch, now)
        self._queue.reorder(ticket, now)
        self._record_slot_time(ticket.org, now)

    def note_answer(self, ticket: Ticket, pausable: bool = False) -> None:
        if attempt := self._running.get(ticket):
            self._attempts.set_stage(attempt, self._stage(pausable))
            self._reclaimer.silent_since.pop(attempt.dispatch, None)
            if attempt.is_stopping:
                self._reclaimer.call_off(attempt)
                self._doubtful_servers.add(attempt.dispatch.server)

    def note_prompt_read(self, ticket: Ticket) -> None:
        if attempt := self._running.get(ticket):
            self._engine_slots.prompt_was_read(attempt.dispatch)

    def note_gone(self, ticket: Ticket, now: float) -> None:
        if ticket in self._running:
            self._stop(ticket, now)
        elif ticket in self._waiters.tickets:
            self._dequeue(ticket, now)

    def tick(self, now: float) -> list[Decision]:
        decisions = self._decide(now)
        if self._engine_slots.held_back:
            return [*self._engine_slots.let_go(decisions), *decisions]
        return decisions

    def reconfigure(
        self, settings: Settings, now: float, states: Mapping[str, ServerState] | None = None
    ) -> list[Decision]:
        """Running requests go on, even on a server that is gone. Servers not in `states` keep their state."""
        before, self.settings = self.settings, settings
        reserved, limits = self._shares.reserved, self._servers.limits()
        self._servers.configure(settings, states or {})
        self._shares.configure(settings, self._servers.capacity, now)
        self._routes.keep_only(settings.servers)
        self._engine_slots.keep_only({*settings.servers, *self._held_slots.on_server})
        self._leaving = {
            ticket: attempt
            for ticket, attempt in self._running.items()
            if self._servers.is_leaving(attempt.dispatch.server)
        }
        for ticket, server, _ in self._kept:
            if (
                not self._servers.is_up(server)
                or self._servers.by_name[server].max_active != limits[server]
                or self._shares.reserved.get(ticket.org, 0) < reserved.get(ticket.org, 0)
            ):
                self._give_up_kept_slots(ticket, now)
        reweighed = settings.weights != before.weights
        refusals: list[Decision] = []
        for ticket in list(self._waiters.tickets):
            need = self._servers.need(ticket)
            if not (need.servers or ticket.paused):
                refusals.append(self._refuse(ticket, Reason.NO_SERVER, now))
            elif need != ticket.need:
                self._dequeue(ticket, now)
                ticket.need = need
                self._enqueue(ticket, now)
            elif reweighed:
                self._queue.reorder(ticket, now)
        self._reclaimer.search_by(now)
        return refusals + self.tick(now)

    def charge(self, org: str, usage: float, now: float) -> None:
        """Adds to the decayed usage that ranks borrowers. Any unit will do, if it is always the same."""
        self._shares.charge(org, usage, now)

    def handover(self, now: float) -> Handover:
        shares = self._shares
        shares.debts.advance(now)
        usage, leads = shares.usage.totals(now), self._siblings.leads(now)
        return Handover(self._turns.latest(), shares.debts.by_org, usage, leads, self._routes.latest())

    def restore(self, handover: Handover, now: float) -> None:
        """Goes on from another scheduler. Call it before the tickets are noted."""
        for path in handover.turns:
            self._turns.take([tuple(path)])
        self._shares.debts.restore(handover.debts, now)
        self._siblings.restore(handover.leads)
        self._routes.restore(handover.routes)
        # The other has filled the slots since this one last scheduled.
        self._engine_slots.forget_owners()
        # What this one has read from the ledger may be newer.
        for org, usage in handover.usage.items():
            self.charge(org, max(0, usage - self._shares.usage.of(org, now)), now)

    def snapshot(self, now: float) -> Snapshot:
        running, waiters = [attempt.dispatch for attempt in self._running.values()], self._waiters.tickets
        return take_snapshot(
            self.settings, self._servers, self._shares, self._held_slots, running, waiters, now
        )

    def drain_slot_seconds(self, now: float) -> dict[str, SlotSeconds]:
        """By organisation, since the last call. Organisations with none are left out."""
        return self._shares.slot_time.take_totals(now)

    def _decide(self, now: float) -> list[Decision]:
        decisions: list[Decision] = []
        if self._waiters.tickets:
            self._shares.debts.advance(now)
            self._dispatch_and_refuse(decisions, now)
        elif self.next_tick is None and not (self._reclaimer.silent_since or self._leaving):
            return decisions
        self._reclaimer.track_waiting(now)
        if self._reclaimer.search_at <= now or not self._waiters.tickets:
            self._reclaim_for_waiters(decisions, now)
        decisions += self._reclaimer.for_silent_streams(now)
        if self._leaving and self._servers.any_free():
            decisions += self._reclaimer.for_moves(list(self._leaving.values()))
        self._set_timer()
        return decisions

    def _dispatch_and_refuse(self, decisions: list[Decision], now: float) -> None:
        while expired := self._waiters.expired(self.settings, now):
            decisions.append(self._refuse(*expired, now))
        self._dispatch(decisions, now)
        while self._just_queued:
            if (ticket := self._just_queued.pop()) in self._waiters.tickets:
                ticket.waited_for = cause_of_wait(ticket, self._servers, self._held_slots)
        while excess := self._waiters.excess(self.settings):
            had_kept_slots = excess in self._kept
            decisions.append(self._refuse(excess, Reason.SHED, now))
            if had_kept_slots:
                self._dispatch(decisions, now)

    def _dispatch(self, decisions: list[Decision], now: float) -> None:
        while choice := self._placement.next_choice(now, may_jump=not self._last_went_out_of_turn):
            ticket = choice.ticket
            if choice.keep is not None:
                self._queue.remove(ticket, now)
                self._kept.add(ticket, choice.server, choice.keep)
                continue
            # Otherwise a request to an idle model would cancel what its sender has had ahead of the others.
            if ticket.waited_for and not ticket.paused:
                self._siblings.take_turn(ticket, now)
            self._dequeue(ticket, now)
            self._last_went_out_of_turn = choice.out_of_turn
            decisions += self._start(choice, self._shares.status(ticket.org, ticket.need.slots), now)

    def _reclaim_for_waiters(self, decisions: list[Decision], now: float) -> None:
        self._review_kept_slots(now)
        while (reclaims := self._reclaimer.for_waiter(now)) is not None:
            decisions += reclaims
            # The reclaim may have moved kept slots to another server or ticket, so that someone can run now.
            self._dispatch(decisions, now)
            self._reclaimer.track_waiting(now)
        self._dispatch(decisions, now)
        self._reclaimer.track_waiting(now)

    def _review_kept_slots(self, now: float) -> None:
        """A ticket queues again if its victims were spared, or if it has lost its turn."""
        for ticket, server, kind in self._kept:
            if kind is KeptFor.RECLAIM:
                if server in self._doubtful_servers:
                    self._give_up_kept_slots(ticket, now)
            elif self._placement.has_overtaken_a_sibling(ticket, now):
                self._give_up_kept_slots(ticket, now)
            elif kind is KeptFor.BORROWER:
                self._kept.remove(ticket)
                if self._shares.status(ticket.org, ticket.need.slots) is ShareStatus.OWED:
                    self._kept.add(ticket, server, KeptFor.OWNER)
                elif self._placement.may_go_on_keeping(ticket, server):
                    self._kept.add(ticket, server, kind)
                else:
                    self._queue.add(ticket, now)
        self._doubtful_servers.clear()

    def _give_up_kept_slots(self, ticket: Ticket, now: float) -> None:
        self._kept.remove(ticket)
        self._queue.add(ticket, now)

    def _set_timer(self) -> None:
        deadlines = (deadline for deadline, _, _ in self._waiters.deadlines(self.settings))
        due = min([self._reclaimer.next_due(), *deadlines])
        self.next_tick = None if due == math.inf else due

    def _stage(self, pausable: bool) -> Stage:
        return Stage.PAUSABLE if pausable and self.settings.pause_streams else Stage.ANSWERING

    def _refuse(self, ticket: Ticket, reason: Reason, now: float) -> Refusal:
        self._dequeue(ticket, now)
        return Refusal(ticket, reason)

    def _receive(self, ticket: Ticket, now: float) -> bool:
        """Says whether the ticket has anything to wait for."""
        if ticket in self._running or ticket in self._waiters.tickets:
            raise ValueError("this ticket is waiting or running already")
        self._shares.debts.advance(now)
        ticket.arrival = ticket.arrival or next(self._arrivals)
        ticket.need = self._servers.need(ticket)
        ticket.start_waiting(now)
        return bool(ticket.need.servers) or ticket.paused

    def _enqueue(self, ticket: Ticket, now: float) -> None:
        self._waiters.add(ticket, now)
        self._just_queued.append(ticket)
        self._siblings.add_waiter(ticket, lambda parent: self._queue.first_waiting(parent, now), now)
        self._queue.add(ticket, now)
        self._reclaimer.queued(ticket, now)
        self._record_slot_time(ticket.org, now)

    def _dequeue(self, ticket: Ticket, now: float) -> None:
        self._shares.debts.advance(now)
        self._waiters.remove(ticket)
        if ticket in self._kept:
            self._kept.remove(ticket)
        else:
            self._queue.remove(ticket, now)
        self._siblings.remove_waiter(ticket)
        self._record_slot_time(ticket.org, now)

    def _start(self, choice: Choice, status: ShareStatus, now: float) -> list[Decision]:
        """Gives its dispatch, unless that is held back for a later `tick`."""
        ticket, server = choice.ticket, self._servers.by_name[choice.server]
        if borrowed := self._placement.runs_as_borrower(ticket, status):
            number = priority.borrowing(self._shares.rank(ticket.org, now), ticket.batch)
        else:
            number = priority.within_share(ticket.batch)
        trial = server.state is ServerState.TRIAL
        dispatch = Dispatch(ticket, choice.server, ticket.need.slots, number, borrowed, trial)
        ticket.attempts += 1
        if ticket.paused:
            ticket.paused_seconds += now - ticket.queued_at
        self._turns.take(ticket.paths)
        if ticket.engine_slots:
            self._engine_slots.pin(dispatch, now)
        self.note_running(dispatch, now)
        return [] if self._engine_slots.holds_back(dispatch) else [dispatch]

    def _stop(self, ticket: Ticket, now: float) -> None:
        dispatch = self._attempts.remove(ticket)
        self._leaving.pop(ticket, None)
        self._engine_slots.stopped(dispatch, now)
        self._reclaimer.silent_since.pop(dispatch, None)
        if (server := self._servers.by_name.get(dispatch.server)) and server.trial is ticket:
            server.trial = None
        self._shares.debts.advance(now)
        self._siblings.advance(ticket, now)
        self._held_slots.release(dispatch)
        self._queue.reorder(ticket, now)
        self._record_slot_time(ticket.org, now)

    def _record_slot_time(self, org: str, now: float) -> None:
        self._shares.slot_time.record(org, self._held_slots.of(org), self._waiters.slots[org], now)
