"""The ASGI application: inference goes straight to `proxy.http`, and everything else to Django."""

import contextlib
import os
from typing import Any, cast

from channels.routing import ProtocolTypeRouter, URLRouter
from django.core.asgi import get_asgi_application
from django.urls import re_path

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "llmflow.settings")
django_application: Any = get_asgi_application()

# Models cannot be imported before Django is set up.
from llmflow.admin_work import gate  # noqa: E402
from llmflow.console import transfers  # noqa: E402
from llmflow.console.urls import socket_patterns  # noqa: E402
from llmflow.core.db.queries import DatabaseUnavailable  # noqa: E402
from proxy import runtime  # noqa: E402
from proxy.errors import unavailable  # noqa: E402
from proxy.http import joining, routing, websockets  # noqa: E402
from proxy.http.request import (  # noqa: E402
    Receive,
    Scope,
    Send,
)


async def http(scope: Scope, receive: Receive, send: Send) -> None:
    try:
        # Not every server sends lifespan events, so the first request may be what starts the gateway.
        gateway = runtime.running or await runtime.start()
    except (runtime.NotReady, DatabaseUnavailable) as error:
        await routing.refuse(
            scope, receive, send, unavailable("not_ready", f"The gateway is not ready: {error}.")
        )
        return
    if routing.handles(scope["path"]):
        await routing.serve(gateway, scope, receive, send)
    elif joining.handles(scope):
        await routing.serve_joining(gateway, scope, receive, send)
    elif transfers.handles(scope["path"]):
        await transfers.serve(gateway, django_application, scope, receive, send)
    else:
        await gate.serve(django_application, scope, receive, send)


async def lifespan(scope: Scope, receive: Receive, send: Send) -> None:
    await receive()
    # If it is not ready, requests will try again, and say why.
    with contextlib.suppress(runtime.NotReady, DatabaseUnavailable):
        await runtime.start()
    await send({"type": "lifespan.startup.complete"})
    await receive()
    await runtime.stop()
    await send({"type": "lifespan.shutdown.complete"})


async def refuse_socket(scope: Scope, receive: Receive, send: Send) -> None:
    if routing.handles(scope["path"]) and "websocket.http.response" in scope.get("extensions", {}):
        await websockets.refuse(scope, send)
    else:
        await send({"type": "websocket.close"})


websocket = URLRouter([*socket_patterns, re_path("", cast(Any, refuse_socket))])
application = ProtocolTypeRouter({"http": http, "websocket": websocket, "lifespan": lifespan})
