"""Our Daphne around a toy application that does what the gateway's own never should."""

import asyncio
import json
import os
import socket
import sys

os.environ["DJANGO_SETTINGS_MODULE"] = "llmflow.settings"

import django

django.setup()

from llmflow.server import daemon  # noqa: E402
from proxy.http import whole_body  # noqa: E402

state = {"flooded": 0, "ended": 0, "calls": 0, "pages": 0}


async def application(scope, receive, send):
    if scope["type"] == "websocket":
        await websocket(scope, receive, send)
    else:
        await whole_body.serve(lambda *given: http(*given[:3]), scope, receive, send, is_stranger=False)


async def http(scope, receive, send):
    state["calls"] += scope["path"] != "/state"
    headers = [(b"x-name", b"a\r\nforged: yes")] if scope["path"] == "/split" else []
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if scope["path"] == "/large":
        for number in range(50):
            await send(
                {"type": "http.response.body", "body": bytes([number]) * 300_000, "more_body": number < 49}
            )
        return
    if scope["path"] == "/page":
        state["pages"] += 1
        await send({"type": "http.response.body", "body": bytes(250_000)})
        return
    if scope["path"] == "/echo":
        seen = [scope[name] for name in ("method", "http_version", "raw_path", "query_string", "headers")]
        await send({"type": "http.response.body", "body": repr([*seen, await receive()]).encode()})
        return
    if scope["path"] == "/crash":
        await send({"type": "http.response.body", "body": b"half", "more_body": True})
        raise RuntimeError("planted")
    if scope["path"] == "/flood":
        await flood(receive, send)
    names = [name.decode() for name, _ in scope["headers"]]
    body = json.dumps({**state, "root_path": scope["root_path"], "headers": names}).encode()
    await send({"type": "http.response.body", "body": body})


async def flood(receive, send):
    await receive()
    gone = asyncio.ensure_future(receive())
    while not gone.done() and state["flooded"] < 200 << 20:
        await send({"type": "http.response.body", "body": bytes(65536), "more_body": True})
        state["flooded"] += 65536
        await asyncio.sleep(0)
    gone.cancel()
    state["ended"] += 1


async def websocket(scope, receive, send):
    await receive()
    await send({"type": "websocket.accept"})
    if scope["path"] == "/deaf":
        await asyncio.sleep(60)
    if scope["path"] == "/flood":
        for _ in range(300):
            await send({"type": "websocket.send", "bytes": bytes(60_000)})
    while (message := await receive())["type"] == "websocket.receive":
        await send({"type": "websocket.send", "text": message["text"]})
    state["closed " + scope["path"]] = message["code"]


async def nothing():
    pass


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    daemon.run(application, listener, daemon.Hooks(nothing, lambda: None, nothing, nothing))
