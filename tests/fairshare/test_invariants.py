"""Whatever happens in whatever order: no limit is passed, no slot leaks, and nobody waits needlessly.

The machine keeps its own books from the decisions alone, and checks the scheduler against them.
"""

import math
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from fairshare.scheduler import Scheduler
from fairshare.servers import ServerState
from fairshare.settings import Settings
from fairshare.tickets import Dispatch, Reason, Reclaim, Ticket

SERVERS = ["one", "two"]
picks = st.integers(0, 99)
pools = st.builds(
    Settings,
    capacity=st.sampled_from([4, 6, 8]),
    shares=st.sampled_from([{"a": 0.5, "b": 0.5}, {"a": 0.75, "b": 0.25}, {"a": 0.25, "b": 0.25}]),
    servers=st.fixed_dictionaries({"one": st.sampled_from([4, 2]), "two": st.sampled_from([2, 4, None])}),
    weights=st.sampled_from([{}, {"x": 3}]),
    overcommit=st.sampled_from([2.5, 1]),
    headroom=st.sampled_from([0, 0, 1]),
    queue_size=st.sampled_from([12, 3]),
    queue_bytes=st.just(100),
    queue_timeout=st.just(30),
    batch_queue_timeout=st.just(90),
    reclaim_streams=st.booleans(),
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
        "size": st.sampled_from([1, 30]),
    }
)


class PoolMachine(RuleBasedStateMachine):
    @initialize(pool=pools)
    def create(self, pool):
        self.now, self.slot_seconds = 0.0, 0.0
        self.scheduler = Scheduler(pool, self.now)
        self.states = dict.fromkeys(SERVERS, ServerState.UP)
        self.waiting, self.running, self.trials = {}, {}, {}
        self.answered, self.reclaimed = set(), {}

    @property
    def pool(self):
        return self.scheduler.settings

    def held(self, wanted):
        return sum(dispatch.slots for dispatch in self.running.values() if wanted(dispatch))

    def serving(self):
        return [name for name, state in self.states.items() if state is not ServerState.DOWN]

    def free(self, server):
        if server in self.trials:
            return 0
        return (self.pool.servers[server] or math.inf) - self.held(lambda other: other.server == server)

    def may_lend(self, slots, snapshot):
        held = self.held(lambda other: other.server in self.serving())
        ceiling = sum(self.pool.servers[name] or math.inf for name in self.serving())
        limit = math.ceil(min(snapshot.capacity * self.pool.overcommit, ceiling)) - self.pool.headroom
        return held == 0 or held + (slots if self.pool.headroom else 1) <= limit

    def apply(self, decisions):
        snapshot = self.scheduler.snapshot(self.now)
        for decision in decisions:
            if isinstance(decision, Dispatch):
                self.start(decision, snapshot)
            elif isinstance(decision, Reclaim):
                self.reclaim(decision, snapshot)
            else:
                since = self.waiting.pop(decision.ticket)
                if decision.reason is Reason.TIMEOUT:
                    assert self.now >= since + self.timeout(decision.ticket)
                if decision.reason is Reason.NO_SERVER:
                    assert not set(decision.ticket.servers) & set(self.serving())

    def start(self, dispatch, snapshot):
        ticket = dispatch.ticket
        del self.waiting[ticket]
        assert dispatch.server in set(ticket.servers) & set(self.serving())
        assert dispatch.slots <= self.free(dispatch.server)
        assert dispatch.borrowed == (dispatch.priority >= 10)
        if dispatch.borrowed:
            assert self.may_lend(dispatch.slots, snapshot)
            assert ticket.reclaims < 2 or not snapshot.orgs[ticket.org].reserved
        elif dispatch.slots == 1 and not self.wide_running(ticket.org):
            within = self.held(lambda other: other.ticket.org == ticket.org and not other.borrowed)
            assert within < snapshot.orgs[ticket.org].reserved
        if self.states[dispatch.server] is ServerState.TRIAL:
            self.trials[dispatch.server] = ticket
        self.running[ticket] = dispatch

    def wide_running(self, org):
        return self.held(lambda other: other.ticket.org == org and other.slots > 1)

    def reclaim(self, reclaim, snapshot):
        ticket = reclaim.ticket
        assert self.running[ticket].borrowed and ticket not in self.reclaimed
        assert reclaim.cuts_stream == (ticket in self.answered)
        assert not reclaim.cuts_stream or (self.pool.reclaim_streams and ticket.streams)
        self.reclaimed[ticket] = reclaim
        left = self.held(lambda other: other.ticket.org == ticket.org and other.ticket not in self.reclaimed)
        assert left >= snapshot.orgs[ticket.org].reserved

    def timeout(self, ticket):
        return self.pool.batch_queue_timeout if ticket.batch else self.pool.queue_timeout

    def forget(self, ticket):
        for book in (self.waiting, self.running, self.reclaimed):
            book.pop(ticket, None)
        self.answered.discard(ticket)
        self.trials = {server: trial for server, trial in self.trials.items() if trial is not ticket}

    @rule(request=requests, copies=st.sampled_from([1, 3, 8]))
    def arrive(self, request, copies):
        for _ in range(copies):
            ticket = Ticket(**request)
            self.waiting[ticket] = self.now
            self.apply(self.scheduler.submit(ticket, self.now))

    @precondition(lambda self: self.running)
    @rule(pick=picks, usage=st.integers(0, 5))
    def finish(self, pick, usage):
        self.forget(ticket := one_of(self.running, pick))
        self.scheduler.charge(ticket.org, usage, self.now)
        self.apply(self.scheduler.finish(ticket, self.now))

    @precondition(lambda self: self.waiting)
    @rule(pick=picks)
    def cancel(self, pick):
        self.forget(ticket := one_of(self.waiting, pick))
        self.apply(self.scheduler.finish(ticket, self.now))

    @precondition(lambda self: self.running)
    @rule(pick=picks)
    def begin_answer(self, pick):
        self.answered.add(ticket := one_of(self.running, pick))
        self.reclaimed.pop(ticket, None)
        self.apply(self.scheduler.answer_began(ticket, self.now))

    @precondition(lambda self: self.running)
    @rule(pick=picks)
    def carry_out_a_reclaim_or_retry(self, pick):
        ticket = one_of(self.reclaimed or self.running, pick)
        ticket.avoid = () if ticket in self.reclaimed else [self.running[ticket].server]
        self.forget(ticket)
        self.waiting[ticket] = self.now if ticket.reclaims <= 2 else ticket.queued_at
        self.apply(self.scheduler.requeue(ticket, self.now))

    @rule(seconds=st.sampled_from([2.5, 0.5, 20]))
    def wait(self, seconds):
        until = self.now + seconds
        while self.now < until:
            due = min(until, self.scheduler.next_tick or until)
            self.slot_seconds += (due - self.now) * self.held(lambda _: True)
            self.now = due
            if due == self.scheduler.next_tick:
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
            assert self.now < self.scheduler.next_tick <= since + self.timeout(ticket)

    @invariant()
    def no_decision_is_left_for_a_tick_that_was_not_asked_for(self):
        assert self.scheduler.tick(self.now) == []

    @invariant()
    def nothing_waits_while_it_could_run(self):
        snapshot = self.scheduler.snapshot(self.now)
        # No public call shows kept slots. They must be for a waiting ticket, and no more than it needs.
        kept, promised = Counter(), Counter()
        kept_for = dict(iter(self.scheduler._kept))
        for ticket, server in kept_for.items():
            assert ticket in self.waiting and snapshot.orgs[ticket.org].reserved
            kept[server] += min(ticket.slots, self.pool.servers[server] or ticket.slots)
            promised[ticket.org] += min(ticket.slots, self.pool.servers[server] or ticket.slots)
        for server in set(kept_for.values()):
            assert self.free(server) < kept[server]
        for ticket in self.waiting.keys() - kept_for:
            usable = [name for name in ticket.servers if name in self.serving()]
            usable = [name for name in usable if name not in ticket.avoid] or usable
            slots = min(ticket.slots, max(self.pool.servers[name] or math.inf for name in usable))
            org = snapshot.orgs[ticket.org]
            within = org.held - org.borrowed + promised[ticket.org] + slots <= org.reserved
            if within or ((ticket.reclaims < 2 or not org.reserved) and self.may_lend(slots, snapshot)):
                assert all(self.free(name) - kept[name] < slots for name in usable)

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        for ticket in [*self.waiting, *self.running]:
            self.scheduler.finish(ticket, self.now)
        snapshot = self.scheduler.snapshot(self.now)
        assert (snapshot.held, snapshot.waiting, self.scheduler.next_tick) == (0, 0, None)
        assert not any(org.held or org.borrowed for org in snapshot.orgs.values())
        totals = self.scheduler.drain_slot_seconds(self.now).values()
        assert sum(total.received for total in totals) == pytest.approx(self.slot_seconds)
        assert sum(total.lent for total in totals) <= sum(total.borrowed for total in totals) + 1e-6


def one_of(tickets, pick):
    return list(tickets)[pick % len(tickets)]


TestPool = PoolMachine.TestCase
TestPool.settings = settings(max_examples=120, stateful_step_count=50)
