"""Uploads and downloads of the console that stream past Django.

Django would keep an upload whole, in memory or in clear on disk. So it gets the request without its body,
and a view that has checked it as any other page hands over the transfer, to be run on the event loop.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from django.http import HttpResponse

from llmflow.admin_work import gate
from proxy.gateway import Gateway
from proxy.http import routing, whole_body
from proxy.http.request import AsgiRequest, Message, Receive, Scope, Send
from proxy.http.sink import HttpSink

Transfer = Callable[[AsgiRequest, HttpSink], Awaitable[None]]

_PATH = re.compile(r"/console/(new/batch-file|batches/[^/]+/\w+\.jsonl)")

# A list, since the view runs in a copy of the context.
_handed_over: ContextVar[list[Transfer]] = ContextVar("handed_over")


def handles(path: str) -> bool:
    return _PATH.fullmatch(path) is not None


def hand_over(transfer: Transfer) -> HttpResponse:
    """The view returns this response, and the client gets the transfer's in its place."""
    _handed_over.get([]).append(transfer)
    return HttpResponse()


async def serve(
    gateway: Gateway, django: gate.Application, scope: Scope, receive: Receive, send: Send
) -> None:
    transfers: list[Transfer] = []
    messages: list[Message] = [{"type": "http.request", "body": b""}]

    async def receive_no_body() -> Message:
        return messages.pop() if messages else await asyncio.get_running_loop().create_future()

    async def send_unless_handed_over(message: Message) -> None:
        if not transfers:
            await send(message)

    _handed_over.set(transfers)
    headers = [(name, value) for name, value in scope["headers"] if name not in whole_body.FRAMING]
    await gate.serve(django, {**scope, "headers": headers}, receive_no_body, send_unless_handed_over)
    if transfers:
        await routing.serve_with(gateway, scope, receive, send, transfers[0])
