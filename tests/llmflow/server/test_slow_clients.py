"""Inference over real sockets, for clients that read slowly, stop reading or hang up."""

import asyncio
import contextlib
import json
import os
import re
import socket
import sys

import pytest
from aiohttp import web

from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import DONE, answer, delta, never, stream, usage
from tests.support.gateway import CHAT
from tests.support.processes import running, wait_until
from tests.support.serve import Served

pytestmark = pytest.mark.long

# Together, far more than the kernel's buffers between the engine and the client hold.
EVENTS, EVENT_BYTES = 1000, 50_000
UVICORN = [sys.executable, "-m", "uvicorn", "--port", "0", "llmflow.asgi:application"]


class Flood:
    """A reply that streams as fast as it is read."""

    sent = 0

    async def __call__(self, request):
        response = await stream()(request)
        for self.sent in range(1, EVENTS + 1):
            await response.write(delta(f"<{self.sent}>".ljust(EVENT_BYTES), counts=usage(10, self.sent)))
        await response.write(delta("", finish="stop") + DONE)
        return response


async def settled(count):
    """The count, once it is above zero and has stopped growing."""
    await eventually(count)
    before = None
    while before != (before := count()):
        await asyncio.sleep(0.5)
    return before


SERVERS = ["serve", pytest.param("uvicorn", marks=pytest.mark.long)]


@pytest.fixture
def start(serve, engine, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(server, limits=""):
            served = serve(pool(), model(engine.url), f"retries = 0\nlimits {{\n{limits}\n}}")
            key = served.new_key()
            if server == "uvicorn":
                served.stop()
                path, log = served.config_path, tmp_path / "uvicorn.log"
                settings = {"LLMFLOW_CONFIG": str(path), "DJANGO_SETTINGS_MODULE": "llmflow.settings"}
                process = stack.enter_context(running(UVICORN, log, env=os.environ | settings))
                url = wait_until(lambda: re.search(r"running on (\S+)", log.read_text()), process, log)[1]
                served = Served(path, process, log, url)
            return Client(served, key, stack)

        yield start


class Client:
    def __init__(self, served, key, stack):
        self.served, self._key, self._stack = served, key, stack

    def connect(self):
        self.socket = self._stack.enter_context(socket.socket())
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
        self.socket.settimeout(60)
        self.socket.connect(("127.0.0.1", self.served.port))
        return self

    def ask(self, version="1.1", connection="close", **fields):
        body = json.dumps(CHAT | fields)
        self.socket.sendall(
            f"POST /v1/chat/completions HTTP/{version}\r\nhost: localhost\r\nconnection: {connection}\r\n"
            f"authorization: Bearer {self._key}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )

    async def read_all(self):
        with self.socket.makefile("rb") as reader:
            return await asyncio.to_thread(reader.read)

    def assert_no_error_was_logged(self):
        assert not re.search("ERROR|Traceback", self.served.log.read_text())


@pytest.mark.parametrize("server", SERVERS)
async def test_a_slow_reader_holds_the_engine_back_and_misses_nothing(start, engine, server):
    client = start(server)
    for version in ("1.1", "1.0"):
        engine.reply = flood = Flood()
        client.connect().ask(version, stream=True)
        assert await settled(lambda flood=flood: flood.sent) < EVENTS
        received = await client.read_all()
        assert [int(number) for number in re.findall(rb"<(\d+)>", received)] == list(range(1, EVENTS + 1))
        assert DONE in received[-100:]
    client.assert_no_error_was_logged()


async def test_a_reader_who_stops_is_dropped_at_the_write_timeout_and_billed(start, engine):
    client = start("serve", 'write_timeout = "500ms"')
    engine.reply = flood = Flood()
    client.connect().ask(stream=True)
    await eventually(lambda: flood.sent and not engine.running)
    assert client.served.stop() == 0
    [row] = client.served.export()
    assert 0 < int(row["completion_tokens"]) <= flood.sent < EVENTS
    client.assert_no_error_was_logged()


@pytest.mark.parametrize("server", SERVERS)
async def test_a_hang_up_at_any_stage_stops_the_engine(start, engine, server):
    client, stall = start(server), asyncio.Event()
    for reply in (never(), stream(stall), stream(delta("one"), stall), Flood()):
        engine.reply = reply
        client.connect().ask(stream=True)
        await settled(lambda reply=reply: getattr(reply, "sent", engine.running))
        assert engine.running
        client.socket.close()
        await eventually(lambda: not engine.running)
    engine.reply = answer()
    client.connect().ask(stream=True)
    assert DONE in await client.read_all()
    client.assert_no_error_was_logged()


async def test_pipelined_requests_wait_until_the_earlier_answers_are_read(start, engine):
    async def long_answer(request):
        choice = {"index": 0, "message": {"content": "x" * 200_000}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice], "usage": usage()})

    client, engine.reply, requests = start("serve").connect(), long_answer, 50
    for _ in range(requests - 1):
        client.ask(connection="keep-alive")
    client.ask()
    assert await settled(lambda: len(engine.received)) < requests
    assert (await client.read_all()).count(b"HTTP/1.1 200 OK") == requests
