"""A whole gateway on a real Redis, in this process."""

import asyncio
import contextlib

import pytest

from accounts.models import Key
from llmflow.core.db.queries import run_query
from tests.proxy.limits.test_estimates import counts, hang_up, says
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import after
from tests.support.redis import Sentinel
from tests.support.usage import put_budget


@pytest.fixture
async def replica(start_gateway, engine, redis_server, monkeypatch):
    monkeypatch.setattr("proxy.redis.client.RENEWAL_MS", 100)
    return await start_gateway(redis_server.hcl, pool(), model(engine.url, upstream="max_active = 4"))


def round_trips(redis_server):
    """The steps of each call since this was last asked, by Redis's own log, less the background's."""
    commands = [entry["command"] for entry in reversed(redis_server.client.slowlog_get(10_000))]
    redis_server.client.slowlog_reset()
    steps = ("admit", "hold", "put_entry", "decide", "take", "end_entry", "tell_scheduler", "settle")
    # The scheduler's report goes out with whatever else is sent in the same round of the loop.
    texts = [str(command).replace('["decide","main","*","report"', "") for command in commands]
    calls = [[step for step in steps if f'["{step}"' in text] for text in texts if "EVALSHA" in text]
    return list(filter(None, calls))


async def test_a_request_with_limits_and_a_budget_takes_two_round_trips_and_one_to_end(
    replica, engine, redis_server
):
    await put_budget(replica, 1)
    key, engine.reply = (
        await replica.new_key(rpm=10, tpm=100_000, max_inflight=1),
        after(gate := asyncio.Event()),
    )
    redis_server.client.config_set("slowlog-log-slower-than", 0, "slowlog-max-len", 10_000)
    reply = replica.chat(key=key)
    await eventually(lambda: engine.running)
    assert round_trips(redis_server) == [["admit"], ["decide"]]
    assert "held" in redis_server.held()
    gate.set()
    assert (await reply).status == 200
    assert round_trips(redis_server) == [["end_entry", "tell_scheduler", "settle"]]
    assert redis_server.held() == {}


async def test_the_scheduler_never_hears_of_a_request_that_its_limits_refuse(replica, engine, redis_server):
    key, engine.reply = await replica.new_key(max_inflight=1), after(gate := asyncio.Event())
    redis_server.client.config_set("slowlog-log-slower-than", 0, "slowlog-max-len", 10_000)
    redis_server.freeze()
    replies = [replica.chat(key=key) for _ in range(3)]
    await eventually(lambda: len(replica.gateway.dispatcher.pools["main"]._by_id) == 3)
    redis_server.thaw()
    await eventually(lambda: engine.running)
    gate.set()
    assert sorted(reply.status for reply in await asyncio.gather(*replies)) == [200, 429, 429]
    log = redis_server.client.slowlog_get(10_000)
    assert sum(str(entry["command"]).count('"dispatch"') for entry in log if "EVALSHA" in str(entry)) == 1


async def test_an_answer_does_not_wait_for_its_cost_to_be_settled_but_its_record_does(
    replica, engine, redis_server
):
    await put_budget(replica, 1)
    ledger, engine.reply = replica.gateway.ledger, after(gate := asyncio.Event())
    reply = replica.chat()
    await eventually(lambda: engine.running)
    redis_server.freeze()
    gate.set()
    assert (await reply).status == 200
    flushed = asyncio.create_task(ledger.flush())
    await asyncio.wait([flushed], timeout=0.3)
    assert ledger.written == 0
    redis_server.thaw()
    await flushed
    assert ledger.written == 1


async def test_a_replica_that_may_have_missed_a_change_trusts_no_cached_key(replica, redis_server):
    assert (await replica.chat()).status == 200
    await run_query(lambda: Key.objects.update(secret_hash="changed unannounced"))
    assert (await replica.chat()).status == 200
    redis_server.client.client_kill_filter(_type="pubsub")
    await eventually(lambda: replica.gateway.problem())
    await eventually(lambda: not replica.gateway.problem())
    assert (await replica.chat()).status == 401


async def test_a_huge_max_tokens_harms_nobody(replica, redis_server):
    await put_budget(replica, 1)
    assert (await replica.chat(key=await replica.new_key(tpm=10), max_tokens=2**63 - 1)).status in (200, 400)
    assert ((await replica.chat()).status, redis_server.held()) == (200, {})


async def test_a_gateway_starts_without_redis_and_serves_once_it_is_there(
    start_gateway, engine, redis_server, monkeypatch
):
    monkeypatch.setattr("proxy.redis.client.RENEWAL_MS", 100)
    redis_server.stop()
    gateway = await start_gateway(redis_server.hcl, pool(), model(engine.url))
    assert (await gateway.chat()).error["code"] == "redis_unavailable"
    redis_server.start()
    await eventually(lambda: not gateway.gateway.problem())
    assert (await gateway.chat()).status == 200


async def test_a_recount_that_ends_as_the_replica_stops_still_corrects_the_shared_spend(
    replica, engine, redis_server
):
    await put_budget(replica, 1)
    engine.tokenizer = after(gate := asyncio.Event(), counts(2))
    await hang_up(replica, engine, says("word " * 200))
    stopping = asyncio.create_task(replica.stop())
    await asyncio.wait([stopping], timeout=0.1)
    gate.set()
    await stopping
    (spent,) = redis_server.client.keys("llmflow:4:spent*")
    assert int(redis_server.client.get(spent)) == 2 * 1000


async def test_usage_outlives_a_restart_of_every_replica(replica, start_gateway, engine, redis_server):
    await replica.chat()
    again = await start_gateway(redis_server.hcl, pool(), model(engine.url))
    assert again.metric("llmflow_fairshare_usage", org="north") == pytest.approx(40_000e-9, rel=0.01)


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_pool_that_is_removed_and_added_again_keeps_its_usage(
    start_gateway, engine, redis_server, configure, restarts
):
    parts = (redis_server.hcl, pool(), model(engine.url, upstream="max_active = 4"))
    without = (redis_server.hcl, 'removed {\npools = ["main"]\nmodels = ["chat"]\n}')
    gateway = await start_gateway(*parts)
    await gateway.chat()
    await gateway.gateway.reload(configure(*without))
    gateway = await start_gateway(*without) if restarts else gateway
    await gateway.gateway.reload(configure(*parts))
    assert (await gateway.chat()).status == 200
    both = pytest.approx(80_000e-9, rel=0.01)
    await eventually(lambda: gateway.metric("llmflow_fairshare_usage", org="north") == both)


@pytest.mark.long
@pytest.mark.parametrize("failover", ["the master dies", "by hand"])
async def test_waiters_and_held_slots_outlive_a_failover(start_gateway, engine, redis_server, failover):
    with contextlib.ExitStack() as stack:
        sentinel = Sentinel(redis_server, stack)
        gateway = await start_gateway(sentinel.hcl, pool(), model(engine.url, upstream="max_active = 4"))
        engine.reply = after(gate := asyncio.Event())
        replies = [gateway.chat() for _ in range(6)]
        await eventually(lambda: engine.running == 4 and gateway.metric("llmflow_queue_depth") == 2)
        old_master = sentinel.standby.client.get("llmflow:4:server")
        if failover == "by hand":
            sentinel.client.sentinel_failover("Main")
        else:
            redis_server.stop()
        await eventually(lambda: sentinel.standby.client.get("llmflow:4:server") != old_master)
        await eventually(lambda: not gateway.gateway.problem() and gateway.metric("llmflow_schedules_pool"))
        assert sentinel.standby.held()["slots:main"] == {engine.url: "4"}
        gate.set()
        assert [reply.status for reply in await asyncio.gather(*replies)] == [200] * 6
        assert engine.most_running == 4
        await gateway.stop()
