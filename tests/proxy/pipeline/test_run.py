"""The pipeline with no HTTP around it."""

import asyncio
import json

import pytest

from accounts.callers import Caller
from proxy.endpoints import ENDPOINTS
from proxy.pipeline.request import Request
from tests.support.clock import eventually
from tests.support.engine import DONE, delta, error, in_turn, stream, usage
from tests.support.gateway import CHAT


class ListSink:
    def __init__(self):
        self.headers, self.written, self.writing_tasks = {}, [], []
        self.has_room, self.ending = True, None

    def watch(self, on_room, on_close):
        self.on_room, self.on_close = on_room, on_close

    def write(self, events):
        self.written.append(events)
        self.writing_tasks.append(asyncio.current_task())
        return self.has_room

    async def finish(self, last, *, streamed):
        self.ending = last

    async def fail(self, error):
        self.ending = error.code


@pytest.fixture
def sink():
    return ListSink()


@pytest.fixture
def run(gateway, sink):
    def start(**fields):
        async def read_body():
            return json.dumps(CHAT | fields).encode()

        chat, caller = ENDPOINTS["/v1/chat/completions"], Caller(key_id="key-1", org="north", team="nlp")
        request = Request(id="req_1", endpoint=chat, read_body=read_body, arrived_at=gateway.gateway.clock())
        return asyncio.create_task(gateway.gateway.pipeline.run(caller, request, sink))

    return start


async def test_any_sink_gets_the_answer_and_the_request_is_recorded(gateway, run, sink):
    await run()
    assert json.loads(sink.ending)["choices"][0]["message"]["content"] == "Hello"
    assert (await gateway.record()).cost == 40_000


async def test_a_refusal_goes_to_the_sink(run, sink):
    await run(model="absent")
    assert sink.ending == "model_not_found"


async def test_a_token_reaches_the_sink_from_the_sockets_callback_and_not_from_a_task(run, sink, engine):
    engine.reply = stream(delta("one"), rest := asyncio.Event(), delta("two", finish="stop"), DONE)
    running = run(stream=True)
    await eventually(lambda: sink.written)
    rest.set()
    await running
    assert (b"two" in sink.written[-1], sink.writing_tasks[-1], sink.ending) == (True, None, DONE)


async def test_a_full_sink_gets_nothing_more_until_it_has_room(run, sink, engine):
    engine.reply = stream(delta("one"), rest := asyncio.Event(), delta("two", finish="stop"), DONE)
    sink.has_room, running = False, run(stream=True)
    await eventually(lambda: sink.written)
    rest.set()
    await eventually(lambda: not engine.running)
    for _ in range(50):
        await asyncio.sleep(0)
    assert (len(sink.written), sink.ending) == (1, None)
    sink.on_room()
    await running
    assert (len(sink.written), sink.ending) == (2, DONE)


async def test_closing_the_sink_stops_the_engine_and_bills_what_was_sent(gateway, run, sink, engine):
    engine.reply = stream(delta("one", counts=usage(10, 1)), asyncio.Event())
    running = run(stream=True)
    await eventually(lambda: sink.written)
    sink.on_close()
    await running
    record = await gateway.record()
    assert (sink.ending, record.outcome, record.completion_tokens) == (None, "aborted", 1)
    await eventually(lambda: engine.cancelled)


async def test_the_meter_forgets_what_a_discarded_attempt_counted(gateway, run, engine):
    counted = b'data: {"choices": [], "usage": {"prompt_tokens": 900, "completion_tokens": 900}}\n\n'
    second = stream(delta("one", counts=usage(10, 1), finish="stop"), DONE)
    engine.reply = in_turn(stream(counted), error(500), second)
    await run(stream=True)
    record = await gateway.record()
    assert (record.attempts, record.prompt_tokens, record.completion_tokens) == (3, 10, 1)
