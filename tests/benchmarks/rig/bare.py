"""The least that a gateway on this stack can do: parse, rewrite and forward, under stock Daphne on uvloop.

Usage: bare.py PORT UPSTREAM_URL [DELAY_SECONDS]. The delay is for the control, which the harness must detect.
"""

import asyncio
import sys
import time

import httpx
import orjson
import uvloop
from httpx_aiohttp import AiohttpTransport


def pass_through(url, delay):
    transport = AiohttpTransport(limits=httpx.Limits(max_connections=None, keepalive_expiry=4))

    async def application(scope, receive, send):
        if scope["method"] != "POST":
            await send({"type": "http.response.start", "status": 404})
            await send({"type": "http.response.body"})
            return
        pieces = [await receive()]
        while pieces[-1].get("more_body"):
            pieces.append(await receive())
        body = orjson.loads(b"".join(piece["body"] for piece in pieces)) | {"model": "smollm2", "priority": 0}
        if delay:
            time.sleep(delay)
        request = httpx.Request(
            "POST", url, headers={"content-type": "application/json"}, content=orjson.dumps(body)
        )
        response = await transport.handle_async_request(request)
        headers = [(b"content-type", response.headers["content-type"].encode())]
        await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
        async for chunk in response.stream:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await response.aclose()
        await send({"type": "http.response.body"})

    return application


def main(port, upstream, delay="0"):
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    from daphne.server import Server

    application = pass_through(httpx.URL(f"{upstream}/v1/chat/completions"), float(delay))
    Server(application, endpoints=[f"tcp:port={port}:interface=127.0.0.1:backlog=2048"]).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
