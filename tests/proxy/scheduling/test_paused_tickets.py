"""A paused answer in its pool's queue, while the gateway stops or its file changes."""

import pytest

from tests.proxy.scheduling.test_starvation import text_of
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.redis import redis_server  # noqa: F401
from tests.support.simulated import until_probed, words

POOL = pool(capacity=1, extra='reclaim_after = "1ms"\nmax_pause = "1h"')


@pytest.fixture(params=["one process", pytest.param("redis", marks=pytest.mark.long)])
def shared(request):
    return request.getfixturevalue("redis_server").hcl if request.param == "redis" else ""


@pytest.fixture
async def first(start_simulated):
    return await start_simulated(allowance=3)


@pytest.fixture
async def gateway(start_gateway, shared, first):
    gateway = await start_gateway(shared, POOL, model(first.url, upstream="max_active = 1"))
    await until_probed(gateway)
    return gateway


@pytest.fixture
async def borrower(gateway):
    reply = gateway.chat(key=await gateway.new_key("chem"), stream=True)
    await reply.until(b"w3")
    return reply


async def test_it_goes_on_during_a_stop_while_a_waiter_is_refused(gateway, first, borrower):
    owner = gateway.chat(stream=True)
    await owner.until(b"w3")
    waiter = gateway.chat()
    await eventually(lambda: gateway.metric("llmflow_queue_depth") == 2)
    gateway.gateway.stop_admitting()
    assert (await waiter).error["code"] == "shutting_down"
    first.release()
    assert [text_of(await reply) for reply in (owner, borrower)] == [words(20)] * 2
    await eventually(lambda: gateway.metric("llmflow_pauses_total", pool="main", org="south") == 1)


async def test_without_a_server_it_waits_for_one_that_a_reload_adds(
    gateway, first, borrower, start_simulated, configure, shared
):
    await first.kill()
    while gateway.metric("llmflow_upstream_healthy"):
        await gateway.gateway.cluster.servers[first.url].check()
    await eventually(lambda: gateway.metric("llmflow_queue_depth") == 1)
    second = await start_simulated()
    await gateway.gateway.reload(configure(shared, POOL, model(second.url, upstream="max_active = 1")))
    assert text_of(await borrower) == words(20)
    await eventually(lambda: gateway.metric("llmflow_moves_total", pool="main", org="south") == 1)


@pytest.mark.parametrize("how", ["drains", "removes"])
async def test_it_moves_when_one_reload_takes_its_server_and_adds_another(
    gateway, first, borrower, start_simulated, configure, shared, how
):
    second = await start_simulated()
    both = model(first.url, second.url, upstream="max_active = 1").replace("max_", "drain = true\nmax_", 1)
    served = both if how == "drains" else model(second.url, upstream="max_active = 1")
    await gateway.gateway.reload(configure(shared, POOL, served))
    await eventually(lambda: second.generations)
    assert text_of(await borrower) == words(20)
    assert [generation.resumed_at for generation in second.generations] == [3]
