"""A seeded simulation of three replicas, with the real script on a real Redis, and a network that fails.

The test carries every message itself, on a clock of its own. A connection keeps its order, so messages are
lost as they really are: a connection breaks with some of them on their way.
"""

import asyncio
import heapq
import itertools
import random
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import orjson
import pytest
import redis

from fairshare.servers import ServerState
from fairshare.tickets import Dispatch, Reclaim, Ticket
from proxy.engines.catalogue import Catalogue
from proxy.limits.redis_counters import RedisCounters
from proxy.redis import connection
from proxy.redis.client import RedisClient
from proxy.scheduling.redis_queue import RedisQueue
from tests.support.configuration import model, pool

SERVERS, MAX_ACTIVE = ["http://one.example", "http://two.example"], 3


@dataclass
class Timer:
    work: object
    arguments: tuple
    is_cancelled: bool = False

    def cancel(self):
        self.is_cancelled = True


class Wire:
    """A connection. What a replica posts together is one call."""

    def __init__(self, session):
        self.session, self.posted, self.calls, self.unanswered = session, [], deque(), deque()
        self.inbound = deque()

    def post(self, step, on_answer):
        self.posted.append((orjson.dumps(step), on_answer))

    def flush(self):
        if self.posted:
            self.calls.append([step for step, _ in self.posted])
            self.unanswered.append([on_answer for _, on_answer in self.posted])
            self.posted = []


class Replica:
    """It is also its own event loop."""

    def __init__(self, world, config):
        self.world, self.timers, self.order = world, [], itertools.count()
        self.wire, self.sessions, self.paused_until, self.reconnect_at = None, 0, 0, 0
        # The dispatches that it has been given, and when each unfinished ticket arrived.
        self.running, self.tickets = {}, {}
        # By ticket: the last word on whether it can be paused, and the reclaim that is yet to be carried out.
        self.is_pausable, self.reclaims = {}, {}
        world.current = self
        self.client = RedisClient(config)
        self.client.replica = f"replica-{next(world.numbers)}"
        self.queue = RedisQueue("main", lambda: world.now, RedisCounters(self.client))
        view = {
            "state": ServerState.UP,
            "max_active": MAX_ACTIVE,
            "draining": False,
            "keeps_probe_slot": False,
        }
        servers = [
            SimpleNamespace(base_url=url, capacity=SimpleNamespace(slots=None), **view) for url in SERVERS
        ]
        self.queue.configure(Catalogue.of(config).pools["main"], servers, config)

    def call_later(self, seconds, work, *arguments):
        timer = Timer(work, arguments)
        heapq.heappush(self.timers, (self.world.now + seconds, next(self.order), timer))
        return timer

    def call_soon(self, work, *arguments):
        return self.call_later(0, work, *arguments)

    def act(self):
        world = self.world
        world.current = self
        if not self.wire and world.now >= self.reconnect_at:
            self.sessions += 1
            self.wire = Wire(self.sessions)
            self.client.use(self.wire)
        while self.wire and self.wire.inbound and not world.happens("delay", 0.3):
            self.receive(*self.wire.inbound.popleft())
        has_room = len(self.tickets) < (1 if world.is_calm else 8)
        if world.is_busy and self.client.is_ready and has_room and world.chance.random() < 0.3:
            self.send()
        while self.timers and self.timers[0][0] <= world.now:
            timer = heapq.heappop(self.timers)[2]
            if not timer.is_cancelled:
                timer.work(*timer.arguments)
        if self.wire:
            self.wire.flush()

    def receive(self, events, results):
        if events is None:
            self.disconnect()
            return
        for topic, event in events:
            for _ in range(1 + self.world.happens("repeat", 0.05)):
                self.client._on_event(topic, event)
        if results is not None:
            for on_answer, result in zip(self.wire.unanswered.popleft(), results, strict=True):
                if on_answer:
                    on_answer(result)

    def disconnect(self):
        """Some of its calls may still reach Redis, even after those of its next connection."""
        wire, self.wire, self.client._connection, self.client.is_ready = self.wire, None, None, False
        self.reconnect_at = self.world.now + 0.2
        wire.flush()
        for on_answer in filter(None, itertools.chain(*wire.unanswered)):
            on_answer(None)
        wire.calls = deque(list(wire.calls)[: self.world.chance.randrange(3)])
        self.world.broken.append((self, wire))

    def send(self):
        chance = self.world.chance
        org, slots = chance.choice(["north", "south", "south"]), chance.choice([1, 1, 1, 2])
        ticket = Ticket(org=org, team="lab", person=chance.choice("abc"), servers=SERVERS, slots=slots)
        ticket.streams = ticket.resumable = True
        self.submit(ticket)
        if self.world.happens("a client leaves", 0.1):
            self.call_later(chance.random(), self.finish, ticket)

    def submit(self, ticket):
        self.tickets.setdefault(ticket, self.world.now)
        self.running.pop(ticket, None)
        self.queue.submit(ticket, self.hear, lambda: None)

    def hear(self, decision):
        ticket, world = decision.ticket, self.world
        if isinstance(decision, Dispatch):
            assert ticket not in self.running
            self.running[ticket] = decision
            world.seen["dispatch"] += 1
            world.seen["a paused answer goes on"] += ticket.paused
            assert 0 <= ticket.paused_seconds <= world.now - self.tickets[ticket] + 0.01
            began, pausable = world.chance.random() / 4, ticket.paused or world.chance.random() < 0.7
            self.during(decision, began, partial(self.begin_answer, pausable=pausable))
            if pausable and world.happens("a tool call begins", 0.3):
                self.during(decision, began + 0.1, partial(self.begin_answer, pausable=False))
            self.during(decision, 1.5 if world.is_calm and len(self.tickets) == 1 else 0.5, self.finish)
        else:
            assert isinstance(decision, Reclaim), "a waiter failed"
            assert self.is_pausable.get(ticket, True) and not decision.cuts_stream, "an answer would be cut"
            world.seen[f"reclaim: {decision.cause}"] += 1
            self.reclaims[ticket] = decision
            self.during(self.running[ticket], 0, self.give_way)

    def begin_answer(self, ticket, pausable):
        self.is_pausable[ticket] = pausable
        self.reclaims.pop(ticket, None)
        self.queue.answer_began(ticket, pausable)

    def give_way(self, ticket):
        if self.reclaims.pop(ticket, None):
            ticket.paused |= self.is_pausable.pop(ticket, False)
            self.submit(ticket)

    def drain(self, is_draining):
        server = self.queue.servers[SERVERS[0]]
        server.draining, server.state = is_draining, ServerState.DOWN if is_draining else ServerState.UP
        server.on_change(server)

    def during(self, dispatch, seconds, work):
        ticket = dispatch.ticket
        self.call_later(seconds, lambda: self.running.get(ticket) is dispatch and work(ticket))

    def finish(self, ticket):
        self.tickets.pop(ticket, None)
        self.running.pop(ticket, None)
        self.queue.finish(ticket)


class World:
    def __init__(self, server, config, seed):
        self.redis, self.config, self.chance = server.client, config, random.Random(seed)
        self.now, self.is_busy, self.seen, self.numbers = 1000.0, True, Counter(), itertools.count()
        self.replicas, self.broken = [], []
        # The script takes its time from its last argument, and hands back what it would publish.
        script = connection.SCRIPT.replace("redis.call('TIME')", "{ 0, table.remove(ARGV) }")
        script = script.replace("redis.call('PUBSUB', 'CHANNELS', pattern)", "KEYS")
        script = script.replace("redis.call('PUBLISH', channel, cjson.encode(its_events))", "")
        self.script = self.redis.register_script(
            script.replace("{ mail[own], results }", "{ mail, results }")
        )

    @property
    def is_calm(self):
        """A stream is moved only to a free slot, so for part of the time there are a few long ones."""
        return self.now % 20 > 10

    def happens(self, what, probability):
        happens = self.is_busy and self.chance.random() < probability
        self.seen[what] += happens
        return happens

    def step(self):
        self.now += 0.02
        for replica in self.chance.sample(self.replicas, 3):
            if self.now >= replica.paused_until:
                replica.act()
            if replica.wire:
                self.carry(replica, replica.wire, delay=0.3)
        for replica, wire in self.broken:
            self.carry(replica, wire, delay=0.95)

    def carry(self, replica, wire, delay):
        name = replica.client.replica
        while wire.calls and not self.happens("delay", delay):
            wires = {other.client.replica: other.wire for other in self.replicas if other.wire}
            arguments = ["", name, wire.session, *wire.calls.popleft(), int(self.now * 10**6)]
            try:
                mail, results = orjson.loads(self.script(list(wires), arguments))
            except redis.ResponseError as error:
                assert str(error).startswith("LEASE")
                self.seen["a lease lapsed"] += 1
                wire.inbound.append((None, None))
                continue
            wire.inbound.append((mail[name], results))
            for recipient, events in mail.items():
                if recipient != name and recipient in wires:
                    wires[recipient].inbound.append((events, None))
            self.check_dispatches(mail)

    def go_wrong(self, step):
        replica = self.chance.choice(self.replicas)
        if self.happens("a connection breaks", 0.01) and replica.wire and self.now >= replica.paused_until:
            self.current = replica
            replica.disconnect()
        if not self.is_calm and self.happens("a pause", 0.006):
            replica.paused_until = self.now + self.chance.choice([1.5, 4, 7])
        if step == 100:  # Whatever the seed, one outlasts its lease.
            replica.paused_until = self.now + 7
        if step % 100 in (50, 75):  # Each reloads its file at a slightly different time.
            for each in self.replicas:
                each.call_later(self.chance.random() / 10, each.drain, step % 100 == 50)
        if step % 1000 == 500:  # It is killed, and another starts.
            self.replicas[self.replicas.index(replica)] = Replica(self, self.config)

    def check_dispatches(self, mail):
        """A slot is given only where it fits beside what the replicas with a lease run or are about to."""
        given = [event for events in mail.values() for _, event in events if is_dispatch(event)]
        sessions = self.redis.hgetall("llmflow:4:sessions") if given else {}
        in_use = Counter()
        for replica in self.replicas:
            if replica.client.replica in sessions:
                for dispatch in replica.running.values():
                    in_use[dispatch.server] += dispatch.slots
                on_its_way = [events or [] for events, _ in replica.wire.inbound] if replica.wire else []
                for _, event in itertools.chain(*on_its_way):
                    if is_dispatch(event) and event[1] in replica.queue._by_id:
                        in_use[event[2]["server"]] += event[2]["slots"]
        assert all(in_use[slots["server"]] <= MAX_ACTIVE for _, _, slots, _ in given)


def is_dispatch(event):
    return isinstance(event, list) and event[0] == "dispatch"


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 7))])
def test_no_slot_is_given_twice_or_leaked_and_every_waiter_is_served(
    redis_server, configure, monkeypatch, seed
):
    world = World(redis_server, configure(pool("main", 6, 'reclaim_after = "50ms"'), model(*SERVERS)), seed)
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: world.current)
    world.replicas = [Replica(world, world.config) for _ in range(3)]
    for step in range(3000):
        world.go_wrong(step)
        world.step()
    world.is_busy = False
    # A waiter that is never served fails the test at its timeout.
    while any(replica.tickets for replica in world.replicas):
        world.step()
    for _ in range(500):
        world.step()
    assert redis_server.held() == {}
    snapshots = [replica.queue.snapshot() for replica in world.replicas]
    assert [(snapshot.held, snapshot.waiting) for snapshot in snapshots] == [(0, 0)] * 3
    assert sum(replica.queue.is_scheduling for replica in world.replicas) == 1
    assert min(world.seen.values()) > 0 and world.seen["dispatch"] > 100 and "a lease lapsed" in world.seen
    assert "reclaim: owner" in world.seen
