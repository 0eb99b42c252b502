"""Reads a request's body for Django, which would itself take one of any size, for any time."""

from collections.abc import Awaitable, Callable

from llmflow.core import config
from llmflow.core.addresses import is_within
from proxy.errors import ApiError, ClientGone
from proxy.http import routing
from proxy.http.request import AsgiRequest, Message, Receive, Scope, Send
from proxy.limits import memory
from proxy.pipeline.interrupts import without_frames

Application = Callable[[Scope, Receive, Send], Awaitable[None]]

# Django keeps a body both as a file in memory and as bytes.
COPIES = 2
_FRAMING = (b"content-length", b"content-encoding", b"transfer-encoding")


async def serve(application: Application, scope: Scope, receive: Receive, send: Send) -> None:
    request = AsgiRequest(scope, receive, config.current())
    with memory.Claim(memory.account, request.holder) as claim:
        try:
            unread = await _read(request, claim)
        except ClientGone:
            return
        except ApiError as error:
            await routing.refuse(scope, receive, send, without_frames(error))
            return
        if unread[0] or request.header(b"content-encoding"):
            headers = [(name, value) for name, value in scope["headers"] if name not in _FRAMING]
            scope = {**scope, "headers": [*headers, (b"content-length", b"%d" % len(unread[0]))]}

        async def receive_whole() -> Message:
            if unread:
                return {"type": "http.request", "body": unread.pop()}
            while (message := await receive())["type"] != "http.disconnect":
                pass
            return message

        await application(scope, receive_whole, send)


async def _read(request: AsgiRequest, claim: memory.Claim) -> list[bytes]:
    """The body comes in a list, so that it can be handed on and not also kept."""
    # Django's middleware will refuse this network, and needs no body for that.
    if not is_within(request.client, request.config.routes.admin.allow):
        return [b""]
    body = await request.read_body()
    claim.resize(COPIES * len(body))
    claim.stage = memory.Stage.RUNNING
    return [body]
