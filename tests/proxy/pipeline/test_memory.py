"""What requests hold, by the account and in truth."""

import asyncio
import gc
import json
import tracemalloc
from types import SimpleNamespace

import pytest

from proxy.limits import memory
from tests.support.clock import eventually
from tests.support.configuration import MASTER_KEY, model, pool
from tests.support.engine import answer, delta, never, stream, usage
from tests.support.gateway import CHAT

MIB = 1 << 20
SIZE = 1_000_000
LIMITS = f"limits {{\nmax_body_bytes = {MIB}\nmax_memory_bytes = {8 * MIB}\n}}"


def long_chat(**fields):
    return json.dumps(CHAT | {"messages": [{"role": "user", "content": "a" * SIZE}]} | fields).encode()


@pytest.fixture
async def bare_engine():
    """Keeps nothing of a request, so that what stays in memory is the gateway's."""

    async def serve(reader, writer):
        try:
            head = await reader.readuntil(b"\r\n\r\n")
            left = int((head.partition(b"content-length: ")[2] + b" 0").split()[0])
            reply = bare.reply if left > SIZE else respond(200 if b"/health" in head else 404, b"{}")
            is_long = left > SIZE
            while left:
                left -= len(await reader.readexactly(min(left, 65536)))
            bare.requests += is_long
            if reply is not None:
                writer.write(reply)
            if reply is None or reply.endswith(b"\n\n"):
                await reader.read()
        except (OSError, asyncio.IncompleteReadError):
            pass
        finally:
            writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        bare = SimpleNamespace(url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", requests=0)
        yield bare


def respond(status, body):
    return b"HTTP/1.1 %d X\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body)


def completion(text="Hello"):
    choice = {"index": 0, "message": {"content": text}, "finish_reason": "stop"}
    return respond(200, json.dumps({"choices": [choice], "usage": usage()}).encode())


BEGUN = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n" + delta("one", counts=usage())


@pytest.fixture
def large_objects():
    """Counts the live blocks of about a body's size or more, with the garbage collector off."""
    gc.disable()
    tracemalloc.start()
    yield lambda: [trace for trace in tracemalloc.take_snapshot().traces if trace.size >= SIZE]
    tracemalloc.stop()
    gc.enable()


async def test_a_body_is_kept_once_while_it_runs_and_freed_however_its_request_ends(
    start_gateway, bare_engine, request
):
    gateway = await start_gateway(LIMITS, "retries = 1", pool(), model(bare_engine.url))
    spent = await gateway.new_key(rpm=1)
    bare_engine.reply = completion()
    assert (await gateway.post("/v1/chat/completions", long_chat(), key=spent)).status == 200
    await gateway.admin("GET", "teams")
    large_objects = request.getfixturevalue("large_objects")

    def post(body=None, path="/v1/chat/completions", **options):
        return gateway.post(path, body or long_chat(), **options)

    async def ends(reply, status):
        assert (await reply).status == status
        await gateway.records()
        assert memory.account.used == 0
        # The thread that parses may be a moment behind.
        await eventually(lambda: not large_objects())

    await ends(post(), 200)
    for options, status in (({"key": spent}, 429), ({"path": "/admin/keys", "key": "wrong"}, 401)):
        refused = await post(**options)
        # It was refused on its headers, so the client still has the body.
        assert len(refused._inbox.get_nowait()["body"]) > SIZE
        await ends(refused, status)
    await ends(post(long_chat(model="absent")), 404)
    await ends(post(long_chat()[:-1]), 400)
    await ends(post(path="/admin/keys", key=MASTER_KEY), 413)
    for bare_engine.reply, streams in ((None, False), (BEGUN, True)):
        before, reply = bare_engine.requests, post(long_chat(stream=streams))
        await eventually(lambda: bare_engine.requests > before and (reply.body or not streams))  # noqa: B023
        (only,) = large_objects()
        assert only.size < 1.1 * SIZE < 1.1 * memory.account.used
        await reply.disconnect()
        await ends(reply, 200 if streams else None)
    for bare_engine.reply, status in ((respond(400, b"{}"), 400), (respond(200, b"{"), 502), (b"", 502)):
        await ends(post(), status)


async def test_running_bodies_stop_at_the_keys_part_and_a_neighbour_is_served(start_gateway, engine):
    gateway = await start_gateway(LIMITS, pool(capacity=16), model(engine.url))
    engine.reply = never()
    for running in range(1, 5):
        gateway.post("/v1/chat/completions", long_chat())
        await eventually(lambda running=running: engine.running == running)
    refused = await gateway.post("/v1/chat/completions", long_chat())
    assert (refused.status, refused.error["code"], engine.running) == (429, "memory_full", 4)
    engine.reply = answer()
    neighbour = await gateway.post("/v1/chat/completions", long_chat(), key=await gateway.new_key())
    assert neighbour.status == 200


async def test_unread_answers_count_until_they_are_sent_and_then_arrive_whole(start_gateway, bare_engine):
    gateway = await start_gateway(LIMITS, pool(), model(bare_engine.url))
    bare_engine.reply, replies = completion("b" * 1_500_000), []
    for _ in range(3):
        replies.append(reply := gateway.post("/v1/chat/completions", long_chat()))
        reply.reading.clear()
        await eventually(lambda reply=reply: reply.status)
    assert [reply.status for reply in replies] == [200, 200, 429]
    assert 3_000_000 < memory.account.used < 3_001_000
    for reply in replies:
        reply.reading.set()
        await reply
    assert len(replies[1].json()["choices"][0]["message"]["content"]) == 1_500_000
    assert memory.account.used == 0


async def test_an_event_that_never_ends_counts_too(start_gateway, engine):
    gateway = await start_gateway(LIMITS, pool(), model(engine.url))
    engine.reply = stream(delta("one"), b"data: " + bytes(5 * MIB), asyncio.Event())
    assert (await gateway.chat(stream=True)).error["code"] == "memory_full"


async def test_an_unread_answer_is_in_flight_until_it_is_sent(start_gateway, bare_engine):
    gateway = await start_gateway(pool(), model(bare_engine.url))
    key, bare_engine.reply = await gateway.new_key(max_inflight=1), completion("b" * 1_000_000)
    unread = gateway.post("/v1/chat/completions", long_chat(), key=key)
    unread.reading.clear()
    await eventually(lambda: unread.status)
    refused = await gateway.post("/v1/chat/completions", long_chat(), key=key)
    assert (refused.status, bare_engine.requests) == (429, 1)
    unread.reading.set()
    await unread
    assert (await gateway.post("/v1/chat/completions", long_chat(), key=key)).status == 200


async def test_a_body_that_is_rewritten_for_a_reload_or_a_tokenizer_takes_no_more_room(
    start_gateway, bare_engine, configure, request
):
    def parts(extra=""):
        return pool(), model(bare_engine.url, upstream="max_active = 1", extra=extra)

    gateway, bare_engine.reply = await start_gateway(*parts()), None
    first = gateway.post("/v1/chat/completions", long_chat())
    await eventually(lambda: bare_engine.requests)
    gateway.post("/v1/chat/completions", long_chat())
    await eventually(lambda: gateway.metric("llmflow_queue_depth"))
    await gateway.gateway.reload(configure(*parts("max_output_tokens = 5")))
    large_objects = request.getfixturevalue("large_objects")
    await first.disconnect()
    # The second request, and the first one's prompt for the tokenizer.
    await eventually(lambda: bare_engine.requests == 3)
    assert max(trace.size for trace in large_objects()) < 1.1 * SIZE
