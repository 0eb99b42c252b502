"""Our Daphne around a toy application that does what the gateway's own never should."""

import asyncio
import json
import os
import socket
import sys

os.environ["DJANGO_SETTINGS_MODULE"] = "llmflow.settings"

import django

django.setup()

from llmflow import server  # noqa: E402

state = {"flooded": 0, "ended": 0, "calls": 0}


async def application(scope, receive, send):
    state["calls"] += scope["path"] != "/state"
    await send({"type": "http.response.start", "status": 200})
    if scope["path"] == "/crash":
        await send({"type": "http.response.body", "body": b"half", "more_body": True})
        raise RuntimeError("planted")
    if scope["path"] == "/flood":
        await flood(receive, send)
    body = json.dumps({**state, "root_path": scope["root_path"]}).encode()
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


async def nothing():
    pass


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    server.run(application, listener, on_start=nothing, on_stop=nothing)
