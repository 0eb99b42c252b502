"""Bodies as they arrive, and what connections hold, through the real application."""

import asyncio
import gc
import gzip
import json
import time
import weakref
from unittest.mock import Mock

import pytest

from llmflow.asgi import application
from llmflow.core.turns import bulk
from llmflow.server.connection import MAX_SKIPPED_BYTES, PIECES_AT_ONCE, SLICE_BYTES
from llmflow.server.request import MAX_UNREAD_BYTES, arrivals
from llmflow.server.transport import READ_BYTES, closings
from proxy.http import refusal_pace
from proxy.limits import memory
from tests.llmflow.server.wire import Server
from tests.support.configuration import MASTER_KEY, model, pool
from tests.support.engine import never
from tests.support.gateway import CHAT

MIB = 1 << 20
BODY = json.dumps(CHAT).encode()


def head(key, length=None, *lines, path="/v1/chat/completions"):
    framing = "transfer-encoding: chunked" if length is None else f"content-length: {length}"
    fields = "".join(
        f"{line}\r\n" for line in ("host: localhost", f"authorization: Bearer {key}", framing, *lines)
    )
    return f"POST {path} HTTP/1.1\r\n{fields}\r\n".encode()


def chat(key, body=BODY, *lines):
    return head(key, len(body), *lines) + body


def long_body(size):
    return json.dumps(CHAT | {"messages": [{"role": "user", "content": "a" * size}]}).encode()


@pytest.fixture
async def start(start_gateway, engine):
    server = Server(application)

    async def start(*parts):
        gateway = await start_gateway(*parts, pool(), model(engine.url))
        return server, gateway

    yield start
    await server.close()
    assert (memory.account.used, server.connections.account.used) == (0, 0)


async def test_a_body_waits_in_the_client_until_the_application_takes_it(configure):
    configure()
    may_read, sizes = asyncio.Event(), []

    async def slow_reader(scope, receive, send):
        await may_read.wait()
        while (message := await receive())["type"] == "http.request":
            sizes.append(len(message["body"]))

    server = Server(slow_reader)
    wire = server.connect(head("any", 20 * MIB) + bytes(20 * MIB))
    await server.settle()
    assert len(wire.unsent) > 19 * MIB
    may_read.set()
    await server.settle()
    assert sum(sizes) == 20 * MIB
    assert max(sizes) <= MAX_UNREAD_BYTES + READ_BYTES
    await server.close()


async def test_a_flood_of_tiny_chunks_is_read_a_few_at_a_time(configure):
    configure()
    server = Server(lambda scope, receive, send: asyncio.sleep(0))
    wire = server.connect(head("any") + b"1\r\na\r\n" * 40_000)
    wire.move()
    assert 0 < len(wire.connection.requests[0].unread) <= PIECES_AT_ONCE + SLICE_BYTES // 6
    await server.close()


async def test_a_refusal_on_the_headers_keeps_no_body_and_asks_for_none(start):
    server, gateway = await start(
        'routes {\ninference { allow = ["127.0.0.1"] }\nadmin { allow = ["127.0.0.1"] }\n}'
    )
    expect = "expect: 100-continue"
    for data, address, status in [
        (head("llmf-wrong", 8 * MIB, expect), "127.0.0.1", 401),
        (head(gateway.key, 8 * MIB, expect), "127.0.0.2", 403),
        (head(gateway.key, 8 * MIB, expect, path="/admin/keys"), "127.0.0.2", 403),
        (head(gateway.key, 9 * MIB, expect), "127.0.0.1", 413),
        (head(gateway.key, 10, expect, "content-encoding: br"), "127.0.0.1", 415),
        (head("llmf-wrong", 8 * MIB), "127.0.0.1", 401),
        (head("llmf-wrong"), "127.0.0.1", 401),
    ]:
        wire = server.connect(data, address)
        await server.until(lambda wire=wire: wire.has_ended)
        assert (wire.statuses, b"connection: close" in wire.received) == ([status], True)
        # A client that sends its whole body before it reads is not reset, and none of that is a request.
        wire.send_all(chat(gateway.key) + bytes(8 * MIB))
        await server.settle()
        assert (wire.unsent, wire.was_reset, wire.statuses, memory.account.used) == (b"", False, [status], 0)


async def test_a_connection_outlives_an_early_refusal_and_the_skipped_body_is_no_request(start, engine):
    server, gateway = await start()
    skipped = chat(gateway.key).ljust(MAX_SKIPPED_BYTES)
    wire = server.connect(head("llmf-wrong", len(skipped)))
    await server.until(lambda: wire.statuses)
    wire.send_all(skipped + head(gateway.key, len(BODY), "expect: 100-continue"))
    await server.until(lambda: wire.statuses == [401, 100])
    packed = gzip.compress(BODY)
    wire.send_all(BODY + head(gateway.key, None, "content-encoding: gzip"))
    wire.send_all(b"%x\r\n%b\r\n0\r\n\r\n" % (len(packed), packed))
    await server.until(lambda: wire.statuses == [401, 100, 200, 200])
    assert (len(engine.received), wire.has_ended) == (2, False)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/admin/keys"])
async def test_paused_uploads_give_way_to_others_and_that_is_logged(start, caplog, monkeypatch, path):
    server, gateway = await start(f"limits {{\nmax_body_bytes = {MIB}\nmax_memory_bytes = {8 * MIB}\n}}")
    monkeypatch.setattr(memory.account, "_reported_at", -memory.REPORT_SECONDS)
    neighbour = await gateway.new_key()
    await gateway.chat()
    key = MASTER_KEY if path.startswith("/admin") else gateway.key
    paused = [server.connect(head(key, MIB, path=path) + bytes(MIB - 1)) for _ in range(33)]
    await server.until(lambda: sum(wire.statuses == [429] for wire in paused) >= 29)
    assert memory.account.used <= 4 * MIB
    served = server.connect(chat(neighbour, long_body(100_000)))
    admin = await gateway.admin("POST", "teams", {"name": "x" * 20_000})
    await server.until(lambda: served.statuses)
    assert (served.statuses, admin.status) == ([200], 400)
    await memory.account.report()
    assert caplog.text.count("gave way to keep within limits.max_memory_bytes") == 1


async def test_unfinished_heads_count_and_give_way(start):
    server, gateway = await start("limits {\nmax_body_bytes = 100000\nmax_memory_bytes = 1000000\n}")
    slow = [server.connect(b"POST / HTTP/1.1\r\nx-long: " + bytes(b"a" * 60_000)) for _ in range(30)]
    served = server.connect(chat(gateway.key))
    await server.until(lambda: served.statuses)
    assert served.statuses == [200]
    assert 0 < sum(not wire.was_reset for wire in slow) <= 500_000 // 60_000


async def test_idle_connections_give_way_to_a_newcomer_and_never_displace_a_running_request(
    start, engine, caplog
):
    server, gateway = await start("limits { max_connections = 8 }")
    usual, engine.reply = engine.reply, never()
    running = [server.connect(chat(gateway.key)) for _ in range(3)]
    await server.until(lambda: engine.running == 3)
    idle = [server.connect(address=f"127.0.0.{number % 5 + 1}") for number in range(50)]
    engine.reply = usual
    newcomer = server.connect(chat(gateway.key), "127.0.0.9")
    await server.until(lambda: newcomer.statuses)
    assert (newcomer.statuses, [wire.was_reset for wire in running]) == ([200], [False] * 3)
    assert sum(not wire.was_reset for wire in idle) <= 4
    await server.connections.enforce_deadlines()
    assert caplog.text.count("limits.max_connections") == 1


async def test_answers_that_lie_unsent_count_against_their_key(start):
    server, gateway = await start()
    wire = server.connect(
        b"GET /v1/models HTTP/1.1\r\nx-api-key: %b\r\n\r\n" % gateway.key.encode() * 3000, room=0
    )
    await server.until(lambda: not wire.connection.writable.is_set())
    assert wire.connection._buffers.holder[:2] == ("north", "nlp")
    assert READ_BYTES < memory.account.used < 3 * READ_BYTES


async def test_a_slow_body_is_refused_when_its_time_is_up(start):
    server, gateway = await start('limits { read_timeout = "50ms" }')
    wires = [server.connect(head(key, 100) + b"{") for key in (gateway.key, "llmf-wrong")]
    await server.until(lambda: all(wire.statuses for wire in wires))
    assert all(wire.connection.is_overdue(time.monotonic() + 1) for wire in wires)
    for wire in wires:
        wire.connection.expire()
    await server.settle()
    assert [(wire.statuses, wire.has_ended) for wire in wires] == [([408], True), ([401], True)]


@pytest.mark.parametrize("line", [b"upgrade: websocket", b"sec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA=="])
async def test_a_websocket_on_the_inference_api_gets_426(start, line):
    server, _ = await start()
    wire = server.connect(b"GET /v1/responses HTTP/1.1\r\nconnection: upgrade\r\n%b\r\n\r\n" % line)
    await server.until(lambda: wire.statuses)
    assert wire.statuses == [426]


async def test_a_request_is_freed_as_it_ends_with_no_timer_and_no_collection(start):
    server, gateway = await start()
    gc.disable()
    try:
        wire = server.connect(head(gateway.key, len(BODY)))
        await server.settle()
        request = weakref.ref(wire.connection.requests[0])
        wire.send_all(BODY)
        await server.until(lambda: not server.connections.tasks)
        assert (wire.statuses, request()) == ([200], None)
    finally:
        gc.enable()


@pytest.mark.parametrize("path", ["/admin/keys", "/scim/v2/Users", "/console/keys/new"])
async def test_a_stranger_is_not_asked_for_a_large_body_and_gets_the_usual_refusal(start, path):
    server, _ = await start()
    small = server.connect(head("wrong", 2, path=path) + b"{}")
    declared = server.connect(head("wrong", 8 * MIB, "expect: 100-continue", path=path))
    endless = server.connect(head("wrong", path=path) + b"%x\r\n%b" % (8 * MIB, bytes(100_000)))
    await server.until(lambda: small.statuses and declared.statuses and endless.statuses)
    assert small.statuses == declared.statuses == endless.statuses != [413]


async def test_admin_bodies_that_wait_give_way_to_a_neighbours_prompt(start, monkeypatch):
    server, gateway = await start(f"limits {{\nmax_body_bytes = {MIB}\nmax_memory_bytes = {8 * MIB}\n}}")
    await gateway.admin("GET", "teams")
    monkeypatch.setattr("llmflow.admin_work.queue.MAX_RUNNING", 0)
    waiting = []
    for _ in range(8):
        waiting.append(server.connect(head(MASTER_KEY, 260_000, path="/admin/keys") + bytes(260_000)))
        await server.settle()
    served = server.connect(chat(gateway.key, long_body(100_000)), "127.0.0.2")
    await server.until(lambda: served.statuses)
    assert (served.statuses, [wire.statuses for wire in waiting if wire.statuses]) == ([200], [[429]])


async def test_one_keys_connections_are_not_all_ranked_again_for_each_newcomer(start, monkeypatch):
    server, gateway = await start("limits { max_connections = 128 }")
    await gateway.chat()
    paused = [server.connect(head(gateway.key, 100)) for _ in range(128)]
    await server.settle()
    monkeypatch.setattr(
        server.connections.account, "_free", free := Mock(wraps=server.connections.account._free)
    )
    newcomers = [server.connect(address="127.0.0.2") for _ in range(5)]
    await server.settle()
    assert (free.call_count, sum(wire.was_reset for wire in paused)) == (1, 5)
    assert not any(wire.was_reset for wire in newcomers)


async def test_large_uploads_take_turns_and_a_small_one_waits_for_none(configure):
    configure()

    async def reader(scope, receive, send):
        while (await receive())["type"] == "http.request":
            pass

    server = Server(reader)
    large = [server.connect(head("any", 2 * MIB) + bytes(2 * MIB)) for _ in range(12)]
    small = server.connect(head("any", 200_000) + bytes(200_000))
    moved = []
    while any(wire.unsent for wire in large):
        moved.append(sum(bool(wire.move()) for wire in large))
        small.move()
        assert len(moved) < 2 or not small.unsent
        await asyncio.sleep(0)
    # In the first round, each shows its head.
    assert max(moved[1:]) == bulk.each_round
    await server.close()


@pytest.mark.parametrize("last_part", ["head", "body"])
async def test_requests_that_arrive_together_take_turns_and_another_key_goes_ahead(configure, last_part):
    configure()
    arrived = []

    async def reader(scope, receive, send):
        while last_part == "body" and (await receive()).get("more_body"):
            pass
        arrived.append(dict(scope["headers"])[b"authorization"])

    server = Server(reader)
    texts = [head(key, 1) + b"x" * (last_part == "body") for key in ["flood"] * 60 + ["quiet"]]
    wires = [server.connect(text[:-1]) for text in texts]
    await server.settle()
    await server.until(lambda: not arrivals.are_in_use)
    for wire, text in zip(wires, texts, strict=True):
        wire.send_all(text[-1:])
        wire.move()
    for _ in range(5):
        await asyncio.sleep(0)
    assert b"Bearer quiet" in arrived
    assert len(arrived) <= 5 * arrivals.each_round
    await server.until(lambda: len(arrived) == len(wires))
    await server.close()


async def test_clients_that_hang_up_together_are_cleared_away_in_turns(start):
    server, _ = await start()
    for wire in [server.connect() for _ in range(3 * closings.each_round)]:
        wire.hang_up()
    assert len(server.connections.members) == 2 * closings.each_round
    await server.until(lambda: not server.connections.members)


async def test_a_refusal_waits_its_turn_only_while_its_client_does(start, monkeypatch):
    server, _ = await start()
    monkeypatch.setattr(refusal_pace.pace, "seconds_for", waits := Mock(return_value=3600))
    wire = server.connect(chat("llmf-wrong"))
    await server.until(lambda: waits.called)
    assert (wire.statuses, len(server.connections.tasks)) == ([], 1)
    wire.hang_up()
    await server.until(lambda: not server.connections.tasks)
