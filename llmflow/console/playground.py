"""Runs the inference path for the playground, and hands its answer to Django as a stream of events."""

import asyncio
import contextvars
from collections.abc import AsyncIterator

import orjson

from accounts.callers import Caller
from llmflow.core.addresses import IPAddress
from proxy import runtime, view
from proxy.exchange import Message

PATH = "/v1/chat/completions"

# The loop holds tasks weakly, and a call must write its record even after its reader has gone.
_running: set[asyncio.Task[None]] = set()


async def chat_as(caller: Caller, body: bytes, address: IPAddress | None) -> AsyncIterator[bytes]:
    """The first event has the call's status and ID. A refusal follows it as an error event."""
    client = _Client(body)
    scope = {"type": "http", "method": "POST", "path": PATH, "headers": [], "client": (str(address), 0)}
    call = view.serve(runtime.gateway(), scope, client.receive, client.send, caller)
    task = asyncio.create_task(call, context=contextvars.Context())
    _running.add(task)
    task.add_done_callback(_running.discard)
    try:
        start = await client.inbox.get()
        headers = dict(start["headers"])
        head = {"status": start["status"], "request_id": headers[b"x-request-id"].decode()}
        yield b"data: %b\n\n" % orjson.dumps(head)
        is_plain = b"event-stream" not in headers[b"content-type"]
        yield b"data: " * is_plain
        more = True
        while more:
            message = await client.inbox.get()
            more = message.get("more_body", False)
            yield message["body"]
        yield b"\n\n" * is_plain
    finally:
        client.leave()


class _Client:
    """The server's side of ASGI for one call. It holds one message, so a slow reader slows the call."""

    def __init__(self, body: bytes) -> None:
        self.inbox: asyncio.Queue[Message] = asyncio.Queue(1)
        self._unsent = [body]
        self._left = asyncio.Event()

    async def receive(self) -> Message:
        if self._unsent:
            return {"type": "http.request", "body": self._unsent.pop()}
        await self._left.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if not self._left.is_set():
            await self.inbox.put(message)

    def leave(self) -> None:
        self._left.set()
        # Frees a `send` that is waiting for room.
        if self.inbox.full():
            self.inbox.get_nowait()
