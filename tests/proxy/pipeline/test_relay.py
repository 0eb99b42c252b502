import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from proxy.http.writers import MAX_QUEUED_BYTES
from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool
from tests.support.engine import DONE, answer, delta, event, hang_up, never, stream, usage

HEARTBEAT = b": keep-alive"
TWO_DELTAS = (delta("one", counts=usage(10, 1)), delta("two", counts=usage(10, 2)))


@pytest.fixture
def limited(start_gateway, engine):
    return lambda limits: start_gateway(pool(), model(engine.url), f"retries = 0\nlimits {{\n{limits}\n}}")


def texts(reply):
    return [item["choices"][0]["delta"]["content"] for item in reply.events if "choices" in item]


async def test_each_event_is_passed_on_as_it_arrives(gateway, engine):
    rest = asyncio.Event()
    engine.reply = stream(delta("one"), rest, delta("two", finish="stop"), DONE)
    reply = gateway.chat(stream=True)
    await reply.until(b"one")
    rest.set()
    assert (await reply).events[-1] == "[DONE]"


@pytest.mark.parametrize(
    ("breaking", "code"),
    [
        (stream(*TWO_DELTAS), "upstream_broken_answer"),
        (stream(*TWO_DELTAS, b'data: {"choices": [{"del'), "upstream_broken_answer"),
        (stream(*TWO_DELTAS, b"data: <html>\n\n", DONE), "upstream_broken_answer"),
        (
            stream(*TWO_DELTAS, event({"error": {"message": "It broke.", "code": 500}}), DONE),
            "upstream_error",
        ),
    ],
    ids=["closed", "half an event", "not JSON", "error event"],
)
async def test_a_broken_stream_ends_in_an_error_event_and_is_recorded_partial(
    gateway, engine, breaking, code
):
    engine.reply = breaking
    reply = await gateway.chat(stream=True)
    assert (texts(reply), reply.error["code"]) == (["one", "two"], code)
    assert b"[DONE]" not in reply.body
    assert b"stop" not in reply.body
    record = await gateway.record()
    assert (record.outcome, record.completion_tokens, record.attempts) == ("partial", 2, 1)


async def test_a_connection_lost_in_mid_answer_ends_in_an_error_event(gateway, engine):
    cut = asyncio.Event()
    engine.reply = hang_up(*TWO_DELTAS, cut)
    reply = gateway.chat(stream=True)
    await reply.until(b"two")
    cut.set()
    assert (await reply).error["code"] == "upstream_unreachable"
    assert ((await gateway.record()).outcome, len(engine.received)) == ("partial", 1)


async def test_a_silent_stream_gets_heartbeats_before_and_between_events(limited, engine):
    gateway, first, second = await limited('heartbeat = "20ms"'), asyncio.Event(), asyncio.Event()
    engine.reply = stream(first, delta("one"), second, delta("two", finish="stop"), DONE)
    reply = gateway.chat(stream=True)
    await reply.until(HEARTBEAT)
    first.set()
    await reply.until(b"one")
    await reply.until(HEARTBEAT, reply.body.count(HEARTBEAT) + 1)
    second.set()
    assert (await reply).body.endswith(DONE)
    assert texts(reply) == ["one", "two"]


async def test_a_failure_after_a_heartbeat_is_an_error_event_and_costs_nothing(limited, engine):
    gateway, end = await limited('heartbeat = "20ms"'), asyncio.Event()
    engine.reply = stream(end)
    reply = gateway.chat(stream=True)
    await reply.until(HEARTBEAT)
    end.set()
    assert ((await reply).status, reply.error["code"]) == (200, "upstream_broken_answer")
    record = await gateway.record()
    assert (record.outcome, record.cost) == ("failed", 0)


async def test_no_heartbeat_is_sent_before_the_engine_has_accepted_the_request(limited, engine):
    gateway = await limited('heartbeat = "5ms"\nupstream_header_timeout = "100ms"')
    engine.reply = never()
    reply = await gateway.chat(stream=True)
    assert (reply.status, reply.error["code"]) == (504, "upstream_timeout")
    await eventually(lambda: not engine.running)


async def test_a_stream_that_stalls_is_cut_at_the_idle_timeout(limited, engine):
    gateway = await limited('upstream_idle_timeout = "300ms"')
    engine.reply = stream(delta("one"), asyncio.Event())
    reply = await gateway.chat(stream=True)
    assert (texts(reply), reply.error["code"]) == (["one"], "upstream_timeout")
    await eventually(lambda: engine.cancelled)


async def test_heartbeats_do_not_put_off_the_idle_timeout(limited, engine):
    gateway = await limited(
        'heartbeat = "20ms"\nupstream_idle_timeout = "300ms"\nmax_request_duration = "10s"'
    )
    engine.reply = stream(delta("one"), asyncio.Event())
    reply = await gateway.chat(stream=True)
    assert (HEARTBEAT in reply.body, reply.error["code"]) == (True, "upstream_timeout")


async def test_a_client_that_is_slow_to_read_is_not_taken_for_a_silent_engine(limited, engine):
    gateway = await limited('upstream_idle_timeout = "200ms"')
    rest = asyncio.Event()
    engine.reply = stream(delta("one" * MAX_QUEUED_BYTES), rest, delta("two", finish="stop"), DONE)
    reply = gateway.chat(stream=True)
    reply.reading.clear()
    await reply.until(b"one")
    rest.set()
    await asyncio.sleep(0.3)
    reply.reading.set()
    assert (await reply).events[-1] == "[DONE]"


async def test_a_server_that_fails_to_send_ends_the_request(gateway, engine):
    engine.reply = stream(delta("one" * MAX_QUEUED_BYTES), asyncio.Event())
    reply = gateway.chat(stream=True)
    reply.reading = Mock(wait=AsyncMock(side_effect=RuntimeError("the server's own fault")))
    await asyncio.wait_for(reply.task, 10)
    assert (await gateway.record()).outcome == "aborted"
    await eventually(lambda: engine.cancelled)


async def test_a_request_is_cut_at_max_request_duration_and_not_retried(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url), 'limits { max_request_duration = "200ms" }')
    engine.reply = never()
    reply = await gateway.chat()
    assert (reply.status, reply.error["code"]) == (504, "request_timeout")
    assert (reply.headers["x-should-retry"], (await gateway.record()).attempts) == ("false", 1)
    await eventually(lambda: not engine.running)


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_answer_beyond_max_response_bytes_is_an_error(limited, engine, streamed):
    gateway = await limited("max_response_bytes = 100")
    reply = await gateway.chat(stream=streamed)
    assert reply.error["code"] == "response_too_large"


async def test_an_aborted_stream_is_billed_by_its_running_count(gateway, engine):
    engine.reply = stream(*(delta("word", counts=usage(12, 2 * n)) for n in range(1, 51)), asyncio.Event())
    reply = gateway.chat(stream=True)
    await reply.until(b"word", 50)
    await reply.disconnect()
    record = await gateway.record()
    assert (record.prompt_tokens, record.completion_tokens, record.cost) == (12, 100, 1_012_000)
    assert (record.outcome, record.estimated) == ("aborted", False)
    await eventually(lambda: engine.cancelled)


async def test_an_aborted_stream_without_counts_is_estimated_from_its_deltas(gateway, engine):
    engine.reply = stream(*[delta("word")] * 50, asyncio.Event())
    reply = gateway.chat(stream=True)
    await reply.until(b"word", 50)
    await reply.disconnect()
    record = await gateway.record()
    assert (record.completion_tokens, record.estimated) == (50, True)
    assert 500_000 < record.cost < 550_000


async def test_a_plain_request_whose_client_leaves_is_closed_upstream_and_estimated(start_gateway, engine):
    clock = Clock()
    gateway = await start_gateway(pool(), model(engine.url, upstream="max_active = 1"), clock=clock)
    engine.reply = never()
    reply = gateway.chat()
    await eventually(lambda: engine.running)
    clock.advance(1)
    await reply.disconnect()
    await eventually(lambda: engine.cancelled)
    record = await gateway.record()
    assert (record.outcome, record.estimated, record.completion_tokens) == ("aborted", True, 5)
    # One second at the default of 5 tokens a second, and a short prompt.
    assert 50_000 < record.cost < 60_000
    engine.reply = answer()
    assert (await gateway.chat()).status == 200


@pytest.mark.long
async def test_a_stream_of_200_000_chunks_is_whole_by_default(gateway, engine):
    chunk = delta("word".ljust(348 - len(delta(""))))
    engine.reply = stream(*[chunk * 1000] * 200, delta("end", finish="stop"), DONE)
    reply = await gateway.chat(stream=True)
    assert (reply.body.count(b"word"), reply.body.endswith(DONE)) == (200_000, True)
