"""The HTTP client for engines, against a server that writes whatever bytes a test gives it."""

import asyncio
import contextlib
import ssl

import pytest

from llmflow.core.config.schema import Limits
from proxy.engines import client as module
from proxy.engines.client import EngineClient, NotConnected
from tests.support.certificates import self_signed
from tests.support.clock import eventually
from tests.support.processes import free_port

OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"
CLOSE = object()


class Scripted:
    """Answers each request with `steps`, then waits for the next on the same connection."""

    def __init__(self):
        self.steps, self.heads, self.writers = [SIZED], [], []

    async def serve(self, reader, writer):
        self.writers.append(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                self.heads.append(await reader.readuntil(b"\r\n\r\n"))
                for step in self.steps:
                    if step is CLOSE:
                        return
                    writer.write(step)
                    await writer.drain()
                    await asyncio.sleep(0)


@contextlib.asynccontextmanager
async def connected(origin="http://127.0.0.1", **options):
    script = Scripted()
    server = await asyncio.start_server(script.serve, "127.0.0.1", 0, **options)
    client = EngineClient(f"{origin}:{server.sockets[0].getsockname()[1]}/root", Limits())
    try:
        yield script, client
    finally:
        client.close()
        server.close()


@pytest.fixture
async def pair():
    async with connected() as both:
        yield both


async def pieces_of(response):
    await response.pass_body_to((pieces := []).append)
    return pieces


async def fetch(client):
    with contextlib.closing(await client.send("GET", "/page", {"x-name": "value"})) as response:
        return response.status_code, b"".join(await pieces_of(response))


@pytest.mark.parametrize("answer", [SIZED, CHUNKED, b"HTTP/1.1 100 Continue\r\n\r\n" + SIZED])
async def test_an_answer_is_read_wherever_it_is_cut_and_the_connection_is_used_again(pair, answer):
    script, client = pair
    for cut in range(len(answer)):
        script.steps = [answer[:cut], answer[cut:]]
        assert await fetch(client) == (200, b"hello")
    assert len(script.writers) == 1
    authority = client.base_url.split("/")[2]
    assert (
        script.heads[0].decode() == f"GET /root/page HTTP/1.1\r\nhost: {authority}\r\nx-name: value\r\n\r\n"
    )


async def test_a_body_without_a_length_runs_to_the_end_of_the_connection(pair):
    script, client = pair
    script.steps = [OK + b"\r\nhel", b"lo", CLOSE]
    assert await fetch(client) == (200, b"hello")


@pytest.mark.parametrize(
    "sent",
    [b"", b"SSH-2.0\r\n", OK, SIZED[:-1], CHUNKED[:-5], OK + b"X-Long: " + b"a" * 400_000 + b"\r\n\r\n"],
    ids=["nothing", "not-http", "half-head", "short-body", "no-last-chunk", "long-head"],
)
async def test_an_answer_that_breaks_off_is_an_error_and_never_a_short_body(pair, sent):
    script, client = pair
    script.steps = [sent, CLOSE]
    with pytest.raises(ConnectionError):
        await fetch(client)


@pytest.mark.parametrize(
    "spoilt",
    [
        SIZED + SIZED.replace(b"hello", b"stray"),
        SIZED.replace(OK, OK + b"Connection: close\r\n"),
        CHUNKED.replace(OK, OK + b"Server: llama.cpp\r\n"),
    ],
)
async def test_a_connection_that_cannot_be_trusted_is_not_used_again(pair, spoilt):
    script, client = pair
    script.steps = [spoilt]
    assert [await fetch(client), await fetch(client)] == [(200, b"hello")] * 2
    assert len(script.writers) == 2


async def test_a_refusal_ends_the_connection_since_the_body_may_lie_unread_in_it(pair):
    script, client = pair
    script.steps = [SIZED.replace(b"200 OK", b"401 Unauthorized")]
    with contextlib.closing(await client.send("POST", "/", {}, b"{}")) as response:
        assert b"".join(await pieces_of(response)) == b"hello"
    await fetch(client)
    assert [head.split()[0] for head in script.heads] == [b"POST", b"GET"]


async def test_bytes_that_nobody_asked_for_close_an_idle_connection(pair):
    script, client = pair
    await fetch(client)
    script.writers[0].write(SIZED.replace(b"hello", b"stray"))
    await eventually(script.writers[0].is_closing)
    assert await fetch(client) == (200, b"hello")


async def test_a_connection_that_the_engine_may_be_about_to_close_is_not_used(pair, monkeypatch):
    script, client = pair
    monkeypatch.setattr(module, "KEEPALIVE_SECONDS", 0)
    await fetch(client)
    await fetch(client)
    assert len(script.writers) == 2


async def test_a_paused_answer_holds_the_engine_back_and_still_arrives_whole(pair):
    script, client = pair
    script.steps = [OK + b"Content-Length: %d\r\n\r\n" % (40 << 20), *[bytes(1 << 20)] * 40]
    with contextlib.closing(await client.send("GET", "/", {})) as response:
        response.set_paused(True)
        passing = asyncio.create_task(response.pass_body_to((pieces := []).append))
        await eventually(lambda: script.writers[0].transport.get_write_buffer_size())
        for _ in range(200):
            await asyncio.sleep(0)
        assert sum(map(len, pieces)) < 1 << 20
        response.set_paused(False)
        await passing
    assert sum(map(len, pieces)) == 40 << 20


async def test_a_connection_that_was_paused_at_the_end_of_an_answer_can_be_used_again(pair):
    script, client = pair
    with contextlib.closing(await client.send("GET", "/", {})) as response:
        await pieces_of(response)
        response.set_paused(True)
    assert (await fetch(client), len(script.writers)) == ((200, b"hello"), 1)


async def test_a_closed_port_is_told_apart_from_a_broken_answer():
    with pytest.raises(NotConnected):
        await fetch(EngineClient(f"http://127.0.0.1:{free_port()}", Limits()))


async def test_https_needs_a_certificate_that_is_trusted_and_names_the_host(tmp_path, monkeypatch):
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(pem := self_signed(tmp_path / "pem"))

    async def through(origin):
        async with connected(origin, ssl=serving) as (_, client):
            return await fetch(client)

    with pytest.raises(NotConnected, match="CERTIFICATE_VERIFY_FAILED"):
        await through("https://localhost")
    monkeypatch.setattr(module, "machine_trust", lambda: ssl.create_default_context(cafile=pem))
    assert await through("https://localhost") == (200, b"hello")
    with pytest.raises(NotConnected, match="mismatch"):
        await through("https://127.0.0.1")
