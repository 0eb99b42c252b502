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
from proxy.pipeline.interrupts import Interruptible, without_frames

# The allotment holds the body. The application sets its stage to `ANSWERED` as it begins to answer.
Application = Callable[[Scope, Receive, Send, memory.Allotment], Awaitable[None]]

# Django keeps a body both as a file in memory and as bytes.
COPIES = 2
# Without a valid credential one can only sign in, which takes far less.
MAX_STRANGERS_BYTES = 64 * 1024
# Stands for a body that was left unread, so that Django itself gives the refusal and counts the failure.
# Should it accept the credential after all, no view can make sense of this.
_UNREAD = bytes(MAX_STRANGERS_BYTES + 1)
FRAMING = (b"content-length", b"content-encoding", b"transfer-encoding")


async def serve(
    application: Application, scope: Scope, receive: Receive, send: Send, *, is_stranger: bool
) -> None:
    request = AsgiRequest(scope, receive, config.current())
    allotment = memory.Allotment(memory.account, request.holder)
    try:
        with Interruptible() as block, allotment:
            allotment.give_way, allotment.stage = block.interrupt_soon, memory.Stage.WAITING
            await application(
                *await _with_body(request, scope, receive, allotment, is_stranger), send, allotment
            )
    except ClientGone:
        pass
    except ApiError as error:
        if allotment.stage is not memory.Stage.ANSWERED:
            await routing.refuse(scope, receive, send, without_frames(error))


async def _with_body(
    request: AsgiRequest, scope: Scope, receive: Receive, allotment: memory.Allotment, is_stranger: bool
) -> tuple[Scope, Receive]:
    """The same request, with its body as one message that is handed over once and not kept."""
    body = await _read(request, is_stranger)
    allotment.resize(COPIES * len(body or b""))
    # What is left of an unread body must not be taken for the client's leaving.
    then: Callable[[], Awaitable[Any]] = asyncio.Event().wait if body is None else receive
    body = _UNREAD if body is None else body
    if body or request.header(b"content-encoding"):
        headers = [(name, value) for name, value in scope["headers"] if name not in FRAMING]
        scope = {**scope, "headers": [*headers, (b"content-length", b"%d" % len(body))]}
    messages = [{"type": "http.request", "body": body}]

    async def receive_whole() -> Any:
        return messages.pop() if messages else await then()

    return scope, receive_whole


async def _read(request: AsgiRequest, is_stranger: bool) -> bytes | None:
    """None if Django will refuse the request whatever its body is, so the client is not asked for that."""
    if not is_within(request.client, request.config.routes.admin.allow):
        return None
    limit = request.config.limits.max_body_bytes
    if not is_stranger or limit <= MAX_STRANGERS_BYTES:
        return await request.read_body()
    try:
        return await request.read_body(MAX_STRANGERS_BYTES)
    except ApiError as error:
        if error.status != 413:
            raise
        return None
