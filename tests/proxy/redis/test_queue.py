"""The queues of several replicas, in one process, on a real Redis. North owns 3 of 4 slots and south 1."""

import asyncio
import random
import time

import pytest
from prometheus_client import CollectorRegistry

from fairshare.tickets import Dispatch, Reason, Reclaim, Ticket
from llmflow.core.jobs import JobRunner
from proxy.engines.catalogue import Catalogue
from proxy.engines.cluster import Cluster, read_engine_keys
from proxy.limits.redis_counters import RedisCounters
from proxy.scheduling.dispatcher import Dispatcher
from tests.proxy.redis.test_client import renew, reopen
from tests.support.clock import eventually
from tests.support.configuration import model, pool

SERVER = "http://gpu.example"


class Replica:
    def __init__(self, client, config, clock):
        self.client = client
        catalogue, self.cluster = Catalogue.of(config), Cluster(JobRunner(), clock, lambda: None)
        self.cluster.configure(catalogue, read_engine_keys(catalogue, config), config)
        self.dispatcher = Dispatcher(self.cluster, RedisCounters(client), clock, CollectorRegistry())
        self.dispatcher.configure(catalogue, config)
        self.queue = self.dispatcher.pools["main"]
        self.heard = {}

    def send(self, org, person="one", **fields):
        ticket = Ticket(org=org, team="lab", person=person, servers=[SERVER], **fields)
        self.heard[ticket] = asyncio.Queue()
        self.submit(ticket)
        return ticket

    def submit(self, ticket):
        self.queue.submit(ticket, self.heard[ticket].put_nowait, lambda: None)

    async def decision(self, ticket):
        return await asyncio.wait_for(self.heard[ticket].get(), 20)

    async def run(self, org, count=1):
        tickets = [self.send(org) for _ in range(count)]
        assert [type(await self.decision(ticket)) for ticket in tickets] == [Dispatch] * count
        return tickets

    def go_deaf(self):
        self.client.listeners["pool:main"] = lambda news: None


@pytest.fixture
async def replicas(join, configure):
    started = []

    async def start(count=2, settings='reclaim_after = "1h"', clock=time.monotonic, max_active=4):
        config = configure(pool(extra=settings), model(SERVER, upstream=f"max_active = {max_active}"))
        started.extend([await join(lambda client: Replica(client, config, clock)) for _ in range(count)])
        return started[-count:]

    yield start
    for replica in started:
        replica.queue.stop_timer()


async def caught_up(*replicas):
    for replica in replicas * 2:
        await replica.client.ask("ping")


async def test_of_two_replicas_that_decide_at_once_only_as_many_run_as_fit(replicas):
    both = await replicas()
    sent = [(replica, replica.send("south")) for replica in both for _ in range(4)]
    await caught_up(*both)
    heard = [replica.heard[ticket].get_nowait() for replica, ticket in sent if replica.heard[ticket].qsize()]
    assert [decision.borrowed for decision in heard] == [False, True, True, True]
    assert [(r.queue.snapshot().held, r.queue.snapshot().waiting) for r in both] == [(4, 4)] * 2


@pytest.mark.parametrize("ending", [0, 3], ids=["a within-share slot", "a borrowed slot"])
async def test_redis_refuses_a_borrower_whose_replica_has_not_heard_of_the_owner(replicas, ending):
    here, there = await replicas()
    running = await here.run("south", 4)
    await caught_up(here, there)
    here.go_deaf()
    borrower, owner = here.send("south"), there.send("north")
    await caught_up(here, there)
    here.queue.finish(running[ending])
    assert isinstance(await there.decision(owner), Dispatch)
    assert here.heard[borrower].empty()


async def test_redis_lets_a_wide_borrower_pass_the_overcommit(replicas):
    (only,) = await replicas(1, "overcommit = 1", max_active=8)
    await only.run("south", 3)
    assert (await only.decision(only.send("south", slots=3))).borrowed


async def test_a_replica_that_does_not_take_its_turn_is_passed_over(replicas, monkeypatch):
    monkeypatch.setattr("proxy.scheduling.redis_queue.REPLICA_WAIT_SECONDS", 0.05)
    here, stuck = await replicas()
    first, *_ = await here.run("south", 4)
    await caught_up(here, stuck)
    stuck.go_deaf()
    stuck.send("south", person="two")
    await caught_up(stuck, here)
    later = here.send("south")
    here.queue.finish(first)
    assert isinstance(await here.decision(later), Dispatch)


async def test_a_borrower_that_its_replica_does_not_stop_is_replaced_by_another(replicas, monkeypatch):
    monkeypatch.setattr("proxy.scheduling.redis_queue.REPLICA_WAIT_SECONDS", 0.05)
    here, stuck = await replicas(settings='reclaim_after = "10ms"')
    *_, newest_here = await here.run("south", 3)
    await stuck.run("south")
    stuck.go_deaf()
    await caught_up(stuck, here)
    here.send("north")
    assert await here.decision(newest_here) == Reclaim(newest_here, False)


async def test_a_replica_that_joins_learns_what_runs_waits_and_was_used(replicas):
    (first,) = await replicas(1)
    await first.run("south", 4)
    first.send("north", size=100)
    first.queue.charge("south", 5000)
    await caught_up(first)
    (second,) = await replicas(1)
    await caught_up(second)
    seen = second.queue.snapshot()
    assert (seen.held, seen.orgs["south"].borrowed, seen.waiting, seen.waiting_bytes) == (4, 3, 1, 100)
    assert (seen.orgs["south"].usage, seen.orgs["south"].rank) == (pytest.approx(5000, rel=1e-3), 1)


async def test_hundreds_of_waiters_can_be_published_in_one_call(replicas, caplog):
    both = await replicas()
    await both[0].run("south", 4)
    for _ in range(500):
        both[0].send("south")
    await caught_up(*both)
    assert ([replica.queue.snapshot().waiting for replica in both], caplog.text) == ([500, 500], "")


async def test_slots_waiters_and_usage_outlive_an_emptied_redis(replicas, redis_server, clock):
    here, there = await replicas()
    first, *_ = await here.run("south", 4)
    waiter = there.send("north")
    here.queue.charge("south", 5000)
    await caught_up(here, there)
    before = redis_server.held()["llmflow:slots:main"]
    redis_server.empty()
    for replica in (here, there):
        replica.client.renew()
    await reopen([here.client, there.client], clock)
    assert redis_server.held()["llmflow:slots:main"] == before
    assert there.heard[waiter].empty()
    here.queue.finish(first)
    assert isinstance(await there.decision(waiter), Dispatch)
    (third,) = await replicas(1)
    await caught_up(third)
    assert third.queue.snapshot().orgs["south"].usage == pytest.approx(5000, rel=1e-3)


async def test_without_redis_a_new_ticket_is_refused_and_a_queued_one_waits(replicas, redis_server, clock):
    (only,) = await replicas(1)
    first, second, *_ = await only.run("south", 4)
    queued = only.send("south")
    redis_server.stop()
    await eventually(lambda: not only.client.is_ready)
    only.queue.finish(first)
    only.queue.finish(second)
    assert (await only.decision(only.send("north"))).reason is Reason.CUT_OFF
    redis_server.start()
    clock.advance(0)
    await reopen([only.client], clock)
    assert isinstance(await only.decision(queued), Dispatch)


async def test_the_pools_slot_seconds_are_reported_once(replicas, clock):
    both = await replicas(clock=clock)
    for replica in both:
        await replica.run("north")
    await caught_up(*both)
    clock.advance(2)
    for replica in both:
        await renew(replica.client)
    reports = [replica.queue.drain_slot_seconds() for replica in both]
    assert [(report["north"].entitled, report["north"].received) for report in reports if report] == [(4, 4)]


@pytest.mark.parametrize("seed", range(2))
async def test_three_busy_replicas_serve_everyone_within_max_active_and_keep_nothing(
    replicas, redis_server, seed
):
    cluster, chance = await replicas(3, 'reclaim_after = "5ms"'), random.Random(seed)
    in_use = []

    async def attempt(replica, ticket):
        """Says whether it finished, or was reclaimed."""
        in_use.append(slots := (await replica.decision(ticket)).slots)
        assert sum(in_use) <= 4
        await asyncio.sleep(chance.random() / 200)
        in_use.remove(slots)
        return replica.heard[ticket].empty() or not await replica.decision(ticket)

    async def client(org):
        for _ in range(15):
            replica = chance.choice(cluster)
            ticket = replica.send(org, chance.choice("abc"), slots=chance.choice([1, 1, 1, 2]))
            if chance.random() > 0.1:
                while not await attempt(replica, ticket):
                    replica.submit(ticket)
            replica.queue.finish(ticket)
            await asyncio.sleep(chance.random() / (20 if org == "north" else 1000))

    await asyncio.gather(*map(client, ["north"] * 3 + ["south"] * 8))
    await caught_up(*cluster)
    assert redis_server.held() == {}
    assert [(r.queue.snapshot().held, r.queue.snapshot().waiting) for r in cluster] == [(0, 0)] * 3
