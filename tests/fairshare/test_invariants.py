"""Whatever happens in whatever order: no limit is passed, no slot leaks, and nobody waits needlessly.

The machine keeps its own books from the decisions alone, and checks the scheduler against them.
"""

import math
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from fairshare.kept_slots import KeptFor
from fairshare.scheduler import Scheduler
from fairshare.servers import ServerState
from fairshare.settings import Settings
from fairshare.tickets import Dispatch, Reason, Reclaim, ReclaimCause, Ticket

SERVERS = ["one", "two"]
picks = st.integers(0, 99)
pools = st.builds(
    Settings,
    capacity=st.sampled_from([4, 6, 8]),
    shares=st.sampled_from([{"a": 0.5, "b": 0.5}, {"a": 0.95, "b": 0.05}, {"a": 0.25, "b": 0.25}]),
    servers=st.fixed_dictionaries({"one": st.sampled_from([4, 2]), "two": st.sampled_from([2, 4, None])}),
    weights=st.sampled_from([{}, {"x": 3}]),
    overcommit=st.sampled_from([None, 2.5, 1]),
    headroom=st.sampled_from([0, 0, 1]),
    queue_size=st.sampled_from([12, 3]),
    queue_bytes=st.just(100),
    queue_timeout=st.just(30),
    batch_queue_timeout=st.just(90),
    reclaim_streams=st.booleans(),
    max_pause=st.sampled_from([3, 10]),
    reclaimable_slots=st.sampled_from([0, 0, 1]),
    draining=st.sampled_from([(), ("one",), ("one", "two")]),
)
requests = st.fixed_dictionaries(
    {
        "org": st.sampled_from(["a", "b", "guest"]),
        "team": st.sampled_from("xy"),
        "person": st.sampled_from("pq"),
        "servers": st.sampled_from([SERVERS, ["one"], ["two"]]),
        "slots": st.sampled_from([1, 1, 1, 2, 5]),
        "batch": st.booleans(),
        "streams": st.booleans(),
        "resumable": st.booleans(),
        "size": st.sampled_from([1, 30]),
    }
)


class PoolMachine(RuleBasedStateMachine):
    @initialize(pool=pools)
    def create(self, pool):
        self.now, self.slot_seconds = 0.0, 0.0
        self.scheduler = Scheduler(pool, self.now)
        self.states = dict.fromkeys(SERVERS, ServerState.UP)
        self.waiting, self.running, self.trials, self.had_kept_slots = {}, {}, {}, {}
        # Running tickets whose answer has begun -> whether they can be paused.
        self.answered, self.reclaimed = {}, {}

    @property
    def pool(self):
        return self.scheduler.settings

    def held(self, wanted):
        return sum(dispatch.slots for dispatch in self.running.values() if wanted(dispatch))

    def serving(self):
        return [name for name, state in self.states.items() if state is not ServerState.DOWN]

    def limit(self, server):
        if self.pool.servers[server] or self.pool.overcommit:
            return self.pool.servers[server] or math.inf
        return math.ceil(self.pool.capacity / len(SERVERS))

    def free(self, server):
        if server in self.trials:
            return 0
        return self.limit(server) - self.held(lambda other: other.server == server)

    def may_lend(self, slots, snapshot):
        held = self.held(lambda other: other.server in self.serving())
        ceiling = sum(map(self.limit, self.serving()))
        limit = (
            math.ceil(min(snapshot.capacity * (self.pool.overcommit or 2.5), ceiling)) - self.pool.headroom
        )
        return held == 0 or held + (slots if self.pool.headroom else 1) <= limit

    def kept(self):
        """No public call shows kept slots."""
        return dict(self.scheduler._kept.by_ticket)

    def apply(self, decisions):
        if decisions:
            snapshot = self.scheduler.snapshot(self.now)
            self.is_reclaiming = any(isinstance(decision, Reclaim) for decision in decisions)
        for decision in decisions:
            if isinstance(decision, Dispatch):
                self.start(decision, snapshot)
            elif isinstance(decision, Reclaim):
                self.reclaim(decision, snapshot)
            else:
                since = self.waiting.pop(decision.ticket)
                self.check_refusal(decision.ticket, decision.reason, since)
        self.had_kept_slots = self.kept()

    def check_refusal(self, ticket, reason, since):
        if reason is Reason.TIMEOUT:
            assert self.now >= since + self.timeout(ticket) - 1e-6
        elif reason is Reason.NO_SERVER:
            assert not set(ticket.servers) & set(self.serving())
            assert not ticket.paused or self.now >= since + self.pool.max_pause - 1e-6
        else:
            assert not ticket.paused

    def start(self, dispatch, snapshot):
        ticket = dispatch.ticket
        del self.waiting[ticket]
        assert dispatch.server in set(ticket.servers) & set(self.serving())
        assert dispatch.slots <= self.free(dispatch.server)
        assert dispatch.borrowed == (dispatch.priority >= 10)
        is_overdue = ticket.paused and ticket.paused_seconds >= self.pool.max_pause
        # Slots that were kept for a ticket are its own, whatever has changed since.
        is_promised = is_overdue or ticket in self.had_kept_slots or self.is_reclaiming
        quota = snapshot.orgs[ticket.org].share * snapshot.capacity
        is_beyond_quota = self.held(lambda other: other.ticket.org == ticket.org) >= quota
        if dispatch.borrowed and is_beyond_quota and not is_promised:
            assert self.may_lend(dispatch.slots, snapshot)
            assert ticket.paused or ticket.reclaims < 2 or not snapshot.orgs[ticket.org].reserved
        elif not dispatch.borrowed and not self.wide_running(ticket.org):
            within = self.held(lambda other: other.ticket.org == ticket.org and not other.borrowed)
            assert within < quota
        if self.states[dispatch.server] is ServerState.TRIAL:
            self.trials[dispatch.server] = ticket
        self.running[ticket] = dispatch
        if ticket.paused:
            self.answered[ticket] = True

    def wide_running(self, org):
        return self.held(lambda other: other.ticket.org == org and other.slots > 1)

    def reclaim(self, reclaim, snapshot):
        ticket, dispatch = reclaim.ticket, self.running[reclaim.ticket]
        assert ticket not in self.reclaimed
        assert reclaim.cuts_stream == (self.answered.get(ticket) is False)
        if reclaim.cuts_stream:
            assert self.pool.reclaim_streams and ticket.streams and dispatch.borrowed
            assert reclaim.cause is ReclaimCause.OWNER
        self.reclaimed[ticket] = reclaim
        if reclaim.cause is ReclaimCause.MOVE:
            assert self.answered[ticket] and set(ticket.servers) & set(self.serving())
            assert dispatch.server in set(self.pool.draining) - set(self.serving())
            return
        assert not ticket.paused or ticket.paused_seconds < self.pool.max_pause
        assert ticket.batch or reclaim.cause is not ReclaimCause.BATCH
        left = self.held(lambda other: other.ticket.org == ticket.org and other.ticket not in self.reclaimed)
        org = snapshot.orgs[ticket.org]
        keeps = math.floor(org.share * snapshot.capacity) if self.answered.get(ticket) else org.reserved
        assert left >= keeps or reclaim.cause is not ReclaimCause.OWNER

    def timeout(self, ticket):
        seconds = self.pool.batch_queue_timeout if ticket.batch else self.pool.queue_timeout
        return seconds + ticket.paused * self.pool.max_pause

    def forget(self, ticket):
        for book in (self.waiting, self.running, self.reclaimed, self.answered):
            book.pop(ticket, None)
        self.trials = {server: trial for server, trial in self.trials.items() if trial is not ticket}

    @rule(request=requests, copies=st.sampled_from([1, 3, 8]), answers=st.booleans())
    def arrive(self, request, copies, answers):
        for _ in range(copies):
            ticket = Ticket(**request)
            self.waiting[ticket] = self.now
            self.apply(self.scheduler.submit(ticket, self.now))
            if answers and ticket in self.running:
                self.answer(ticket, ticket.resumable)

    @precondition(lambda self: self.running)
    @rule(pick=picks, usage=st.integers(0, 5))
    def finish(self, pick, usage):
        self.forget(ticket := one_of(self.running, pick))
        self.scheduler.charge(ticket.org, usage, self.now)
        self.apply(self.scheduler.finish(ticket, self.now))

    @precondition(lambda self: self.waiting)
    @rule(pick=picks)
    def leave_while_waiting_or_paused(self, pick):
        paused = [ticket for ticket in self.waiting if ticket.paused]
        self.forget(ticket := one_of(paused or self.waiting, pick))
        self.apply(self.scheduler.finish(ticket, self.now))

    @precondition(lambda self: self.running)
    @rule(pick=picks, pausable=st.booleans())
    def begin_answer_or_stop_being_pausable(self, pick, pausable):
        ticket = one_of(self.running, pick)
        self.answer(ticket, pausable and ticket.resumable and ticket not in self.answered)

    def answer(self, ticket, pausable):
        self.answered[ticket] = pausable
        self.reclaimed.pop(ticket, None)
        self.apply(self.scheduler.answer_began(ticket, self.now, pausable))

    @precondition(lambda self: self.running)
    @rule(pick=picks)
    def carry_out_a_reclaim_or_lose_the_server(self, pick):
        self.interrupt(one_of(self.reclaimed or self.running, pick))

    def interrupt(self, ticket):
        ticket.avoid = () if ticket in self.reclaimed else [self.running[ticket].server]
        pausable = self.answered.get(ticket)
        self.forget(ticket)
        if pausable is False:
            self.apply(self.scheduler.finish(ticket, self.now))
            return
        ticket.paused = bool(pausable)
        self.waiting[ticket] = self.now if ticket.paused or ticket.reclaims <= 2 else ticket.queued_at
        self.apply(self.scheduler.requeue(ticket, self.now))

    @rule(seconds=st.sampled_from([2.5, 0.5, 11]))
    def wait(self, seconds):
        until = self.now + seconds
        while self.now < until:
            due = min(until, self.scheduler.next_tick or until)
            self.slot_seconds += (due - self.now) * self.held(lambda _: True)
            self.now = due
            self.apply(self.scheduler.tick(self.now))

    @rule(server=st.sampled_from(SERVERS), state=st.sampled_from([ServerState.UP, *ServerState]))
    def change_health(self, server, state):
        if self.states[server] is not state:
            self.trials.pop(server, None)
        self.states[server] = state
        self.apply(self.scheduler.reconfigure(self.scheduler.settings, self.now, {server: state}))

    @rule(pool=pools)
    def reconfigure(self, pool):
        self.apply(self.scheduler.reconfigure(pool, self.now))

    @invariant()
    def the_counts_agree(self):
        snapshot = self.scheduler.snapshot(self.now)
        assert snapshot.waiting == len(self.waiting)
        for name, server in snapshot.servers.items():
            assert server.held == self.held(lambda other, name=name: other.server == name)
        for name, org in snapshot.orgs.items():
            assert org.held == self.held(lambda other, name=name: other.ticket.org == name)
        assert sum(org.reserved for org in snapshot.orgs.values()) <= snapshot.capacity <= self.pool.capacity

    @invariant()
    def the_queue_is_within_its_bounds(self):
        new = [ticket for ticket in self.waiting if not ticket.attempts]
        assert len(new) <= self.pool.queue_size
        assert sum(ticket.size for ticket in new) <= self.pool.queue_bytes
        for ticket, since in self.waiting.items():
            assert self.now < self.scheduler.next_tick <= since + self.timeout(ticket) + 1e-6

    @invariant()
    def no_decision_is_left_for_a_tick_that_was_not_asked_for(self):
        assert self.scheduler.tick(self.now) == []

    @invariant()
    def nothing_waits_while_it_could_run(self):
        snapshot = self.scheduler.snapshot(self.now)
        kept_for, kept = self.kept(), Counter()
        for ticket, server, _ in kept_for.values():
            assert ticket in self.waiting
            kept[server] += min(ticket.slots, self.limit(server))
        for _, server, kind in kept_for.values():
            assert self.free(server) < kept[server] or kind is KeptFor.BORROWER
        for ticket in self.waiting.keys() - kept_for:
            if not (usable := [name for name in ticket.servers if name in self.serving()]):
                assert ticket.paused
                continue
            if any(ticket in wide.later for wide in self.scheduler._queue._wide.values()):
                continue
            usable = [name for name in usable if name not in ticket.avoid] or usable
            slots = min(ticket.slots, max(map(self.limit, usable)))
            org = snapshot.orgs[ticket.org]
            promised = sum(other.need.slots for other in kept_for if other.org == ticket.org)
            within = org.held - (0 if self.pool.headroom else org.borrowed) + promised + slots <= org.reserved
            may_borrow = (
                ticket.paused or ticket.reclaims < 2 or not org.reserved
            ) and not ticket.need.may_hold_on
            is_overdue = (
                ticket.paused and ticket.paused_seconds + self.now - ticket.queued_at > self.pool.max_pause
            )
            if within or is_overdue or (may_borrow and self.may_lend(slots, snapshot) and not kept):
                assert all(self.free(name) - kept[name] < slots for name in usable)

    def teardown(self):
        """Once the servers are back and what runs has ended, every waiter has run, with no time passing."""
        if not hasattr(self, "scheduler"):
            return
        for server in SERVERS:
            self.change_health(server, ServerState.UP)
        while self.running:
            self.finish(0, 0)
        assert not (self.waiting or self.scheduler._queue._wide or self.scheduler._held_slots.widest)
        snapshot = self.scheduler.snapshot(self.now)
        assert (snapshot.held, snapshot.waiting, self.scheduler.next_tick) == (0, 0, None)
        assert not any(org.held or org.borrowed for org in snapshot.orgs.values())
        totals = self.scheduler.drain_slot_seconds(self.now).values()
        assert sum(total.received for total in totals) == pytest.approx(self.slot_seconds)
        assert sum(total.lent for total in totals) <= sum(total.borrowed for total in totals) + 1e-6


def one_of(tickets, pick):
    return list(tickets)[pick % len(tickets)]


TestPool = PoolMachine.TestCase
TestPool.settings = settings(max_examples=80, stateful_step_count=50)
