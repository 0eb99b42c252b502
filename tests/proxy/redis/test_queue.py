"""The queues of several replicas, in one process, on a real Redis. North owns 3 of 4 slots and south 1."""

import asyncio
import random
import time

import pytest
from prometheus_client import CollectorRegistry

from fairshare.tickets import Dispatch, Reason, Reclaim, ReclaimCause, Ticket
from llmflow.core.jobs import JobRunner
from proxy.engines.breaker import Cause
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
        """As if it were paused. Gives a function that lets it hear what it has missed."""
        missed, listeners = [], dict(self.client.listeners)
        for topic in ("replica:main", "scheduler:main"):
            self.client.listeners[topic] = lambda news, topic=topic: missed.append((topic, news))

        def wake():
            self.client.listeners |= listeners
            for topic, news in missed:
                listeners[topic](news)

        return wake

    def load(self):
        snapshot = self.queue.snapshot()
        return snapshot.held, snapshot.waiting

    def find(self, cause):
        server = self.cluster.servers[SERVER]
        server.breaker.open(cause, 0)
        server.health.check_failed()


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
    """Until every message has been answered, and every replica has the scheduler's latest report."""
    for replica in replicas * 3:
        await replica.client.ask("ping")
    for replica in replicas:
        await renew(replica.client)
    for replica in replicas * 2:
        await replica.client.ask("ping")


def scheduling(*replicas):
    return [replica.queue.is_scheduling for replica in replicas]


async def test_one_replica_schedules_for_all_and_each_reports_the_whole_pool(replicas):
    both = await replicas()
    sent = [(replica, replica.send("south", tokens=10)) for replica in both for _ in range(4)]
    await caught_up(*both)
    heard = [replica.heard[ticket].get_nowait() for replica, ticket in sent if replica.heard[ticket].qsize()]
    assert sorted(decision.borrowed for decision in heard) == [False, True, True, True]
    assert scheduling(*both) == [True, False]
    assert [(r.load(), r.queue.snapshot().orgs["south"].tokens) for r in both] == [((4, 4), 40)] * 2


async def test_a_replica_hears_nothing_of_the_others_requests(replicas):
    scheduler, busy, idle = await replicas(3)
    await caught_up(scheduler, busy, idle)
    heard = []
    idle.client.listeners |= dict.fromkeys(("replica:main", "scheduler:main"), heard.append)
    for ticket in await busy.run("south", 4):
        busy.queue.finish(ticket)
    await caught_up(scheduler, busy, idle)
    assert {kind for kind, *_ in heard} == {"report"}


async def test_a_clean_stop_hands_the_pool_over_at_once(replicas, join):
    leaving, staying = await replicas()
    await leaving.run("south", 4)
    waiter = staying.send("south")
    await caught_up(leaving, staying)
    await join.clients.pop(0).close()
    assert isinstance(await staying.decision(waiter), Dispatch)


async def test_a_deposed_scheduler_is_not_heard_and_steps_down(replicas, clock, redis_server):
    paused, other = await replicas()
    first, *_ = await other.run("south", 4)
    earlier = other.send("south", person="two")
    await caught_up(paused, other)
    wake = paused.go_deaf()
    paused.client.renew = paused.client._stop_renewing
    paused.client.renew()
    other.queue.finish(first)
    await other.client.ask("ping")
    owner = other.send("north")
    clock.advance(3)
    await renew(other.client)
    assert isinstance(await other.decision(owner), Dispatch)
    wake()
    (waiting,) = (id for id, attempt in other.queue._by_id.items() if attempt.ticket is earlier)
    await paused.client.ask("decide", "main", other.client.replica, "refusal", waiting, "shed", "")
    del paused.client.renew
    await caught_up(paused, other)
    assert other.heard[earlier].empty()
    assert (scheduling(paused, other), paused.load()) == ([False, True], (4, 1))


async def test_a_replica_that_does_not_take_its_slot_is_passed_over_until_it_speaks(replicas, monkeypatch):
    monkeypatch.setattr("proxy.scheduling.pool_lease.PATIENCE_SECONDS", 0.05)
    here, stuck = await replicas()
    first, second, third, _ = await here.run("south", 4)
    owners = [stuck.send("north"), stuck.send("north")]
    later = [here.send("south"), here.send("south")]
    await caught_up(stuck, here)
    wake = stuck.go_deaf()
    here.queue.finish(first)
    assert isinstance(await here.decision(later[0]), Dispatch)
    monkeypatch.setattr("proxy.scheduling.pool_lease.PATIENCE_SECONDS", 1000)
    here.queue.finish(second)
    assert isinstance(await here.decision(later[1]), Dispatch)
    wake()
    await caught_up(stuck, here)
    assert (here.load(), [stuck.heard[owner].qsize() for owner in owners]) == ((4, 2), [0, 0])
    here.queue.finish(third)
    assert isinstance(await stuck.decision(owners[0]), Dispatch)


async def test_a_borrower_that_its_replica_does_not_stop_is_replaced_by_another(replicas, monkeypatch):
    monkeypatch.setattr("proxy.scheduling.pool_lease.PATIENCE_SECONDS", 0.05)
    here, stuck = await replicas(settings='reclaim_after = "10ms"')
    *_, newest_here = await here.run("south", 3)
    await stuck.run("south")
    stuck.go_deaf()
    here.send("north")
    assert await here.decision(newest_here) == Reclaim(newest_here, False)


async def test_a_reclaim_that_crosses_the_start_of_the_answer_is_called_off(replicas):
    here, there = await replicas(settings='reclaim_after = "10ms"')
    *_, newest_here = await here.run("south", 3)
    (answering,) = await there.run("south")
    wake = there.go_deaf()
    here.send("north")
    await eventually(lambda: here.queue._scheduler._kept.by_ticket)
    await caught_up(here, there)
    there.queue.answer_began(answering)
    wake()
    assert await here.decision(newest_here) == Reclaim(newest_here, False)
    assert (there.heard[answering].empty(), answering.reclaims) == (True, 0)


async def test_a_new_scheduler_knows_what_can_be_paused_and_how_long_a_pause_has_lasted(
    replicas, join, clock
):
    leaving, staying = await replicas(settings='reclaim_after = "1ms"')
    pausable, *others = await staying.run("south", 4)
    for ticket in (pausable, *others):
        staying.queue.answer_began(ticket, pausable=ticket is pausable)
    others[0].paused, others[0].paused_seconds, others[0].servers = True, 5, []
    staying.submit(others[0])
    others += await staying.run("south")
    staying.queue.answer_began(others[-1])
    await caught_up(leaving, staying)
    clock.advance(2)
    await join.clients.pop(0).close()
    await caught_up(staying)
    (paused,) = [ticket for ticket in staying.queue._lease._by_ticket if ticket.paused]
    assert 7 <= paused.paused_seconds < 30
    staying.send("north")
    assert await staying.decision(pausable) == Reclaim(pausable, False, ReclaimCause.OWNER)


async def test_a_server_that_only_the_scheduler_cannot_reach_serves_the_others(replicas):
    scheduler, other = await replicas()
    await other.run("south", 4)
    cut_off, waiter = scheduler.send("south"), other.send("south")
    scheduler.find(Cause.DOWN)
    assert (await scheduler.decision(cut_off)).reason is Reason.NO_SERVER
    await caught_up(scheduler, other)
    assert (other.queue.snapshot().capacity, other.heard[waiter].empty()) == (4, True)
    other.find(Cause.DOWN)
    assert (await other.decision(waiter)).reason is Reason.NO_SERVER
    await caught_up(scheduler, other)
    assert other.queue.snapshot().capacity == 0


async def test_a_pool_that_its_scheduler_no_longer_has_goes_to_a_replica_that_does(replicas):
    reloaded, other = await replicas()
    reloaded.queue.withdraw()
    await other.run("south")
    assert scheduling(reloaded, other) == [False, True]


async def test_a_replica_that_joins_learns_what_runs_waits_and_was_used(replicas):
    (first,) = await replicas(1)
    await first.run("south", 4)
    first.send("north", size=100)
    first.queue.charge("south", 5000)
    await caught_up(first)
    (second,) = await replicas(1)
    await caught_up(first, second)
    seen = second.queue.snapshot()
    assert (seen.held, seen.orgs["south"].borrowed, seen.waiting, seen.waiting_bytes) == (4, 3, 1, 100)
    assert (seen.orgs["south"].usage, seen.orgs["south"].rank) == (pytest.approx(5000, rel=1e-3), 1)


async def test_hundreds_of_waiters_can_be_published_in_one_call(replicas, caplog):
    both = await replicas()
    await both[0].run("south", 4)
    for _ in range(500):
        both[0].send("south")
    await caught_up(*both)
    assert [replica.load() for replica in both] == [(4, 500)] * 2 and "ERROR" not in caplog.text


async def test_slots_waiters_and_usage_outlive_an_emptied_redis(replicas, redis_server, clock):
    here, there = await replicas()
    first, *_ = await here.run("south", 4)
    waiter = there.send("north")
    here.queue.charge("south", 5000)
    await caught_up(here, there)
    here.client.on_renewal.clear()
    before = redis_server.held()["slots:main"]
    redis_server.empty()
    for replica in (here, there):
        replica.client.renew()
    await reopen([here.client, there.client], clock)
    await caught_up(here, there)
    assert redis_server.held()["slots:main"] == before
    assert there.heard[waiter].empty()
    here.queue.finish(first)
    assert isinstance(await there.decision(waiter), Dispatch)
    (third,) = await replicas(1)
    await caught_up(here, there, third)
    assert third.queue.snapshot().orgs["south"].usage == pytest.approx(5000, rel=1e-3)


async def test_a_new_scheduler_keeps_the_order_of_waiters_that_were_sent_together(replicas, join):
    leaving, staying = await replicas(max_active=1)
    await leaving.run("north")
    waiters = [staying.send("north") for _ in range(12)]
    await caught_up(leaving, staying)
    await join.clients.pop(0).close()
    await caught_up(staying)
    for waiter in waiters:
        await caught_up(staying)
        assert staying.heard[waiter].qsize() == 1
        staying.queue.finish(waiter)


async def test_a_ticket_whose_end_was_never_sent_does_not_keep_its_slot(replicas, redis_server):
    (only,) = await replicas(1)
    ticket = only.send("north")
    # As when the end goes with an admission that is refused.
    only.client.steps_of(lambda: only.queue.finish(ticket))
    await caught_up(only)
    assert (redis_server.held(), only.load()) == ({}, (0, 0))


async def test_without_redis_a_waiter_waits_up_to_its_timeout(replicas, redis_server, clock, monkeypatch):
    monkeypatch.setattr("proxy.scheduling.redis_queue.PATIENCE_SECONDS", 0)
    (only,) = await replicas(1, 'batch_queue_timeout = "10ms"')
    first, second, *_ = await only.run("south", 4)
    queued = only.send("south")
    redis_server.stop()
    await eventually(lambda: not only.client.is_ready)
    only.queue.finish(first)
    only.queue.finish(second)
    assert (await only.decision(only.send("north", batch=True))).reason is Reason.TIMEOUT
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
