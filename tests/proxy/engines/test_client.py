import asyncio

import pytest
from aiohttp import web

from llmflow.core.config.schema import Limits
from proxy.engines.client import EngineClient
from tests.support.configuration import model, pool
from tests.support.engine import answer


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
async def test_every_spelling_of_a_base_url_reaches_the_same_path(start_gateway, engine, suffix):
    gateway = await start_gateway(pool(), model(engine.url + suffix))
    await gateway.chat()
    assert [received.path for received in engine.received] == ["/v1/chat/completions"]


async def test_a_redirect_is_not_followed(gateway, engine, start_engine):
    elsewhere = await start_engine()

    async def redirect(request):
        return web.Response(status=307, headers={"location": elsewhere.url + request.path})

    engine.reply = redirect
    reply = await gateway.chat()
    assert (reply.status, elsewhere.received) == (502, [])
    assert "location" not in reply.headers


async def test_a_proxy_in_the_environment_is_not_used(start_gateway, engine, start_engine, monkeypatch):
    proxy = await start_engine()
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    gateway = await start_gateway(pool(), model(engine.url))
    await gateway.chat()
    assert (len(engine.received), proxy.received) == (1, [])


async def test_an_engines_cookie_goes_neither_to_the_client_nor_back_to_it(gateway, engine):
    async def with_cookie(request):
        response = await answer()(request)
        response.set_cookie("session", "first-caller")
        return response

    engine.reply = with_cookie
    assert "set-cookie" not in (await gateway.chat()).headers
    await gateway.chat()
    assert "cookie" not in engine.received[1].headers


async def test_an_answer_of_no_stated_length_that_is_broken_off_does_not_pass_for_a_whole_one():
    writers = []

    async def begin_answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n\r\nhalf")
        writers.append(writer)

    async with await asyncio.start_server(begin_answer, "127.0.0.1", 0) as server:
        client = EngineClient(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", Limits())
        response = await client.send("GET", "/", {})
        client.break_off_answers()
        await asyncio.sleep(0)
        with pytest.raises(ConnectionError):
            await response.pass_body_to(lambda piece: False)
        writers[0].close()
