"""A gateway that is told to stop, while two requests run and others wait."""

import asyncio

import pytest

from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import after, error
from tests.support.redis import redis_server  # noqa: F401


@pytest.fixture(params=["one process", "redis"])
async def busy(request, start_gateway, engine):
    shared = [request.getfixturevalue("redis_server").hcl] if request.param == "redis" else []
    return await start_gateway(*shared, pool(capacity=3), model(engine.url, upstream="max_active = 3"))


def is_told_to_retry(reply):
    return (reply.status, reply.error["code"], "retry-after" in reply.headers) == (503, "shutting_down", True)


async def test_waiters_are_told_at_once_and_only_what_was_running_goes_on(busy, engine):
    engine.reply = after(gate := asyncio.Event())
    running = [busy.chat(), busy.chat()]
    await eventually(lambda: engine.running == 2)
    # The free slot is kept for the wide one, so its leaving would let the next one start.
    waiting = [busy.chat(key=await busy.new_key("chem"), n=2)]
    await eventually(lambda: busy.metric("llmflow_queue_depth") == 1)
    waiting += [busy.chat(stream=streamed) for streamed in (False, True)]
    await eventually(lambda: busy.metric("llmflow_queue_depth") == 3)

    busy.gateway.stop_admitting()
    assert all([is_told_to_retry(await reply) for reply in [*waiting, busy.chat()]])
    gate.set()
    assert [(await reply).status for reply in running] == [200, 200]
    # With Redis, the scheduler hears of a waiter's leaving after its client has been answered.
    await eventually(lambda: busy.metric("llmflow_queue_depth") == 0)
    assert len(engine.received) == 2


async def test_a_failed_attempt_is_not_made_again(busy, engine):
    engine.reply = after(gate := asyncio.Event(), error(500))
    reply = busy.chat()
    await eventually(lambda: engine.running)
    busy.gateway.stop_admitting()
    gate.set()
    assert (is_told_to_retry(await reply), len(engine.received)) == (True, 1)
