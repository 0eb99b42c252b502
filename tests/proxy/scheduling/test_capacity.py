"""A pool that sets no capacity. North owns three quarters of it, and south one."""

import asyncio
from datetime import timedelta

import pytest
from django.db.models import F

from budgets.models import UsageRecord
from llmflow.core.db.queries import run_query
from tests.support.clock import Clock, eventually
from tests.support.configuration import model
from tests.support.engine import answer, never
from tests.support.joining import join

RARE_CHECKS = 'health { interval = "1h" }'


def following(extra=""):
    return f'pool "main" {{\n{extra}\n}}\n{RARE_CHECKS}'


def shares(gateway):
    snapshot = gateway.gateway.dispatcher.pools["main"].snapshot()
    return snapshot.capacity, snapshot.orgs["north"].reserved, snapshot.orgs["south"].reserved


async def llama(start_engine, slots):
    engine = await start_engine()
    engine.pose_as("llamacpp")
    engine.props = {"total_slots": slots}
    return engine


async def test_it_is_the_sum_over_the_servers_in_service(start_gateway, start_engine):
    small, large = await llama(start_engine, 4), await llama(start_engine, 12)
    gateway = await start_gateway(following(), model(small.url, large.url, engine=None))
    assert (shares(gateway), gateway.metric("llmflow_pool_capacity")) == ((16, 12, 4), 16)

    large.health_status, server = 503, gateway.gateway.cluster.servers[large.url]
    while server.state != "down":
        await server.check()
    assert (shares(gateway), gateway.metric("llmflow_quota", org="south")) == ((4, 3, 1), 1)
    (pool,) = (await gateway.admin("GET", "fairshare")).json()["data"]
    assert [(row["capacity"], row["capacity_reason"]) for row in pool["servers"]] == [
        (4, "the slots that it reports"),
        (0, "it is out of service"),
    ]

    large.health_status, large.props = 200, {"total_slots": 8}
    await server.check()
    assert shares(gateway) == (12, 9, 3)


@pytest.mark.parametrize(("headroom", "runs"), [(1, 3), (40, 1)])
async def test_headroom_holds_and_never_shuts_a_small_pool(start_gateway, engine, headroom, runs):
    engine.reply = never()
    gateway = await start_gateway(
        following(f"headroom = {headroom}"), model(engine.url, upstream="max_active = 4")
    )
    queue, south = gateway.gateway.dispatcher.pools["main"], await gateway.new_key("chem")
    for _ in range(5):
        gateway.chat(key=south)
    await eventually(lambda: queue.snapshot().held + queue.snapshot().waiting == 5)
    assert queue.snapshot().held == runs
    assert queue._scheduler.settings.headroom == min(headroom, 3)


async def test_a_vllm_without_max_active_is_sent_no_more_than_is_assumed(start_gateway, engine):
    gateway = await start_gateway(following("overcommit = 4"), model(engine.url))
    server = gateway.gateway.dispatcher.pools["main"].snapshot().servers[engine.url]
    assert (server.max_active, shares(gateway)) == (64, (64, 48, 16))


class Measured:
    """A vLLM of 40 sequences, whose KV cache holds four requests of 10,000 tokens."""

    def __init__(self, start_gateway, engine):
        self._start_gateway, self._engine = start_gateway, engine
        engine.pose_as("vllm", context=32_000)
        engine.metrics = 'vllm:cache_config_info{engine="0",kv_cache_size_tokens="40000"} 1.0\n'

    async def start(self):
        served = model(self._engine.url, upstream="max_active = 40")
        self.gateway = await self._start_gateway(following(), served, clock=Clock())
        server = self.gateway.gateway.cluster.servers[self._engine.url]
        await eventually(lambda: server.capacity.long_requests)
        return self

    async def serve(self, team, count, prompt, **fields):
        self._engine.reply, key = answer(prompt, 100), await self.gateway.new_key(team)
        replies = await asyncio.gather(*(self.gateway.chat(key=key, **fields) for _ in range(count)))
        assert {reply.status for reply in replies} == {200}
        await self.gateway.records()

    async def steps(self, count):
        seen = []
        for _ in range(count):
            await self.gateway.gateway.dispatcher.capacity_job.work()
            seen.append(shares(self.gateway)[0])
        return seen


@pytest.fixture
async def vllm(start_gateway, engine):
    return await Measured(start_gateway, engine).start()


async def test_long_requests_lower_it_slowly_and_it_recovers_when_they_are_past(vllm):
    await vllm.serve("nlp", 5, 9900)
    await vllm.serve("chem", 5, 9900)
    assert await vllm.steps(10) == [36, 32, 28, 24, 20, 16, 12, 8, 4, 4]
    assert shares(vllm.gateway) == (4, 3, 1)
    await vllm.start()
    assert shares(vllm.gateway) == (4, 3, 1)
    await run_query(lambda: UsageRecord.objects.update(finished_at=F("finished_at") - timedelta(minutes=16)))
    assert await vllm.steps(2) == [8, 12]


async def test_one_organisation_lowers_it_by_no_more_than_its_share(vllm):
    await vllm.serve("nlp", 5, 100)
    await vllm.serve("chem", 20, 31_000)
    assert await vllm.steps(4) == [36, 32, 30, 30]


async def test_a_few_long_requests_or_a_large_max_tokens_do_not_lower_it(vllm):
    await vllm.serve("nlp", 4, 31_000)
    await vllm.serve("nlp", 6, 100, max_tokens=30_000)
    assert await vllm.steps(2) == [40, 40]


async def test_a_joined_server_that_dies_with_no_request_is_out_at_the_second_check(
    start_gateway, new_engine, joinable
):
    gateway, engine = await start_gateway(following(), joinable()), await new_engine()
    await join(gateway, "job", engine.url)
    await engine.stop()
    seen = [shares(gateway)]
    for _ in range(2):
        await gateway.gateway.cluster.servers[engine.url].check()
        seen.append(shares(gateway))
    assert seen == [(4, 3, 1), (4, 3, 1), (0, 0, 0)]
