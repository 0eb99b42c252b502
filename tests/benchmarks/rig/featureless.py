"""llmflow's own server and engine client with nothing between them: no key, no JSON, no queue and no record.

What a router costs beyond this is all that llmflow's features could cost if it were to be as light.

Usage: featureless.py PORT UPSTREAM_URL, with LLMFLOW_CONFIG set.
"""

import asyncio
import contextlib
import os
import socket
import sys

import django


def pass_through(client):
    async def application(scope, receive, send):
        writer = scope["extensions"]["llmflow.direct_writes"]["writer"]
        pieces = [await receive()]
        while pieces[-1]["more_body"]:
            pieces.append(await receive())
        body = b"".join(piece["body"] for piece in pieces)
        response = await client.send(scope["method"], scope["path"], {}, body)

        def pass_on(piece):
            writer.write_body(piece, more=not response.is_complete)
            return False

        with contextlib.closing(response):
            writer.write_head(response.status_code, ())
            await response.pass_body_to(pass_on)
        writer.write_body(b"", more=False)

    return application


def main(port, upstream):
    os.environ["DJANGO_SETTINGS_MODULE"] = "llmflow.settings"
    django.setup()
    from llmflow.core import config
    from llmflow.server import daemon
    from proxy.engines.client import EngineClient

    def nothing():
        return asyncio.sleep(0)

    hooks = daemon.Hooks(start=nothing, ready=lambda: None, reload=nothing, stop=nothing)
    listener = socket.create_server(("127.0.0.1", int(port)), backlog=2048)
    daemon.run(pass_through(EngineClient(upstream, config.current().limits)), listener, hooks)


if __name__ == "__main__":
    main(*sys.argv[1:])
