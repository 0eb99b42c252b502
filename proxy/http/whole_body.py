"""Reads a request's body for Django, which would itself take one of any size, for any time."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from llmflow.core import config
from llmflow.core.addresses import is_within
from proxy.errors import ApiError, ClientGone
from proxy.http import routing
from proxy.http.request import AsgiRequest, Receive, Scope, Send
from proxy.limits import memory
from proxy.pipeline.interrupts import without_frames

Application = Callable[[Scope, Receive, Send], Awaitable[None]]

# Django keeps a body both as a file in memory and as bytes.
COPIES = 2
_FRAMING = (b"content-length", b"content-encoding", b"transfer-encoding")


async def serve(application: Application, scope: Scope, receive: Receive, send: Send) -> None:
    request = AsgiRequest(scope, receive, config.current())
    if not is_within(request.client, request.config.routes.admin.allow):
        # Django's middleware needs no body to refuse this network, so the client is not asked for one.
        await application(scope, _receiver(b"", then=asyncio.Event().wait), send)
        return
    with memory.Claim(memory.account, request.holder) as claim:
        try:
            body = await request.read_body()
            claim.resize(COPIES * len(body))
        except ClientGone:
            return
        except ApiError as error:
            body = b""
            await routing.refuse(scope, receive, send, without_frames(error))
            return
        if body or request.header(b"content-encoding"):
            headers = [(name, value) for name, value in scope["headers"] if name not in _FRAMING]
            scope = {**scope, "headers": [*headers, (b"content-length", b"%d" % len(body))]}
        claim.stage, receive = memory.Stage.RUNNING, _receiver(body, then=receive)
        del body
        await application(scope, receive, send)


def _receiver(body: bytes, then: Callable[[], Awaitable[Any]]) -> Receive:
    """Hands the body over once, and does not keep it."""
    messages = [{"type": "http.request", "body": body}]

    async def receive() -> Any:
        return messages.pop() if messages else await then()

    return receive
