import asyncio
import gc
import random
import time

import pytest

from proxy.endpoints.prepared import PreparedRequest
from proxy.pipeline.running import RunningRequest
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import answer, delta, error, hang_up, in_turn, never, stream
from tests.support.processes import free_port


@pytest.fixture
async def second(start_engine):
    return await start_engine()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "failing",
    [error(500), error(503), error(401), hang_up(), stream()],
    ids=["500", "503", "401", "cut", "empty"],
)
async def test_a_failure_before_the_answer_is_retried_elsewhere_and_charged_once(
    start_gateway, engine, second, failing, streamed
):
    gateway = await start_gateway(pool(), model(engine.url, second.url))
    engine.reply = failing
    assert (await gateway.chat(stream=streamed)).status == 200
    record = await gateway.record()
    assert (record.outcome, record.attempts, record.upstream, record.cost) == ("completed", 2, "gpu2", 40_000)
    assert gateway.metric("llmflow_upstream_retries_total", upstream="gpu1") == 1


async def test_a_heartbeat_does_not_stand_in_the_way_of_a_retry(start_gateway, engine):
    gateway, end = (
        await start_gateway(pool(), model(engine.url), 'limits { heartbeat = "20ms" }'),
        asyncio.Event(),
    )
    engine.reply = in_turn(stream(end), answer())
    reply = gateway.chat(stream=True)
    await reply.until(b": keep-alive")
    end.set()
    assert (await reply).events[-1] == "[DONE]"
    assert (await gateway.record()).attempts == 2


@pytest.mark.parametrize(("setting", "attempts"), [("", 3), ("retries = 0", 1)])
async def test_attempts_are_bounded_and_a_failure_costs_nothing(start_gateway, engine, setting, attempts):
    gateway = await start_gateway(pool(), model(engine.url), setting)
    engine.reply = error(500)
    reply = await gateway.chat()
    assert (reply.status, reply.error["code"], len(engine.received)) == (502, "upstream_error", attempts)
    record = await gateway.record()
    assert (record.outcome, record.cost) == ("failed", 0)


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_request_that_brings_engines_down_reaches_no_third(start_gateway, start_engine, streamed):
    engines = [await start_engine() for _ in range(3)]
    gateway = await start_gateway(pool(), model(*(engine.url for engine in engines)))
    for engine in engines:
        engine.reply = hang_up()
    reply = await gateway.chat(stream=streamed)
    assert (reply.status, reply.error["code"]) == (502, "upstream_unreachable")
    assert sorted(len(engine.received) for engine in engines) == [0, 1, 1]
    assert reply.headers["x-should-retry"] == "false"


async def test_servers_that_refuse_the_connection_may_take_all_the_retries(start_gateway, engine):
    closed = [f"http://127.0.0.1:{free_port()}" for _ in range(2)]
    gateway = await start_gateway(pool(), model(*closed, engine.url))
    assert (await gateway.chat()).status == 200
    assert (await gateway.record()).attempts == 3


async def test_a_silent_server_is_not_waited_for_twice(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url), 'limits { upstream_header_timeout = "50ms" }')
    engine.reply = never()
    assert (await gateway.chat()).status == 504
    assert (await gateway.record()).attempts == 1


async def test_a_500_about_the_context_is_the_callers_error(start_gateway, engine, second):
    gateway = await start_gateway(pool(), model(engine.url, second.url))
    engine.reply = second.reply = error(500, "This model's maximum context length is 512 tokens.")
    replies = [await gateway.chat() for _ in range(10)]
    assert {(reply.status, reply.error["code"]) for reply in replies} == {(400, "context_length_exceeded")}
    assert len(engine.received + second.received) == 10
    assert gateway.metric("llmflow_upstream_healthy") == 2


async def test_a_new_conversation_goes_to_the_least_loaded_server(start_gateway, engine, second):
    gateway = await start_gateway(pool(capacity=16), model(engine.url, second.url))
    engine.reply = second.reply = never()
    for number, width in enumerate([3, 1, 1, 1], start=1):
        gateway.chat(n=width, prompt_cache_key=f"conversation-{number}")
        await eventually(lambda number=number: engine.running + second.running == number)
    assert sorted([engine.running, second.running]) == [1, 3]


async def test_a_stuck_server_holds_up_no_call_to_another(start_gateway, engine, second):
    models = (
        model(engine.url, name="stuck", upstream="max_active = 120"),
        model(second.url, upstream="max_active = 8"),
    )
    gateway = await start_gateway(pool(capacity=128), *models)
    engine.reply = never()
    stuck = [gateway.chat(model="stuck") for _ in range(130)]
    await eventually(lambda: engine.running >= 120)
    assert [(await gateway.chat()).status for _ in range(3)] == [200] * 3
    assert not any(reply.task.done() for reply in stuck)


async def test_nothing_is_left_of_many_short_requests_of_which_a_tenth_were_aborted(start_gateway, engine):
    gateway = await start_gateway(pool(capacity=8), model(engine.url, upstream="max_active = 8"))
    key, chance = await gateway.new_key(max_inflight=20), random.Random(3)

    async def reply(request):
        endless = (await request.json())["user"] == "leaves"
        return await (stream(delta("word"), asyncio.Event()) if endless else answer())(request)

    async def client():
        for number in range(50):
            leaves = number % 10 == 0
            sent = gateway.chat(key=key, stream=chance.random() < 0.5, user="leaves" if leaves else "stays")
            if leaves:
                await asyncio.sleep(chance.random() / 20)
                await sent.disconnect()
            else:
                assert (await sent).status == 200

    engine.reply = reply
    gc.collect()
    calls_before = sum(type(thing) is RunningRequest for thing in gc.get_objects())
    await asyncio.gather(*(client() for _ in range(20)))
    await eventually(lambda: not engine.running)

    outcomes = [record.outcome for record in await gateway.records()]
    assert (outcomes.count("completed"), outcomes.count("aborted")) == (900, 100)
    gauges = ("inflight", "inflight_tokens", "upstream_inflight", "queue_depth", "queue_bytes")
    assert [gateway.metric(f"llmflow_{name}") for name in gauges] == [0] * len(gauges)
    gc.collect()
    assert sum(type(thing) is RunningRequest for thing in gc.get_objects()) <= calls_before


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_prompt_is_freed_with_its_answer_and_not_left_to_the_garbage_collector(
    gateway, engine, streamed
):
    def prompts_in_memory():
        return sum(type(thing) is PreparedRequest for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = prompts_in_memory()
        for _ in range(10):
            assert (await gateway.chat(stream=streamed)).status == 200
        assert prompts_in_memory() == before
    finally:
        gc.enable()


@pytest.mark.parametrize(("servers", "runs"), [(1, 1), (3, 2)])
async def test_a_500_after_long_work_is_tried_on_one_other_server_at_most(
    start_gateway, start_engine, servers, runs
):
    engines, late = [await start_engine() for _ in range(servers)], []
    urls = [engine.url for engine in engines]
    gateway = await start_gateway(pool(), model(*urls), clock=lambda: time.monotonic() + sum(late))

    def works_then_fails(request):
        late.append(1)
        return error(500, "Words that nobody has seen.")(request)

    for engine in engines:
        engine.reply = works_then_fails
    assert ((await gateway.chat()).error["code"], len(late)) == ("upstream_error", runs)
