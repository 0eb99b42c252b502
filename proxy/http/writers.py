"""Sends a response by plain calls, which ASGI itself does not offer."""

import asyncio
from collections import deque
from collections.abc import Callable, Collection
from typing import Protocol

from proxy.http.request import Message, Receive, Send

# The ASGI extension of a server that offers a `Writer` of its own, under the key "writer".
DIRECT_WRITES = "llmflow.direct_writes"
MAX_QUEUED_BYTES = 64 * 1024

Headers = Collection[tuple[bytes, bytes]]


class Writer(Protocol):
    def watch(self, on_room: Callable[[], None], on_close: Callable[[], None]) -> None: ...

    def write_head(self, status: int, headers: Headers) -> None: ...

    def write_body(self, body: bytes, more: bool) -> bool:
        """False means that the client is behind, until `on_room`."""

    async def drain(self) -> None:
        """Waits until there is room."""


class QueuedWriter:
    """For any other ASGI server: one task awaits `send` for each message, and another the disconnect."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._queue: deque[Message] = deque()
        self._queued_bytes = 0
        self._on_room: Callable[[], None] = lambda: None
        self._on_close: Callable[[], None] = lambda: None
        self._sending: asyncio.Task[None] | None = None
        self._watching: asyncio.Future[Message] | None = None

    def watch(self, on_room: Callable[[], None], on_close: Callable[[], None]) -> None:
        self._on_room, self._on_close = on_room, on_close
        self._watching = asyncio.ensure_future(self._receive())
        self._watching.add_done_callback(lambda received: on_close())

    def write_head(self, status: int, headers: Headers) -> None:
        self._add({"type": "http.response.start", "status": status, "headers": list(headers)})

    def write_body(self, body: bytes, more: bool) -> bool:
        return self._add({"type": "http.response.body", "body": body, "more_body": more})

    def _add(self, message: Message) -> bool:
        self._queue.append(message)
        self._queued_bytes += len(message.get("body", b""))
        self._sending = self._sending or asyncio.create_task(self._send_queued())
        return self._queued_bytes <= MAX_QUEUED_BYTES

    async def drain(self) -> None:
        if self._sending:
            await asyncio.shield(self._sending)

    def close(self) -> None:
        for task in (self._sending, self._watching):
            if task:
                task.cancel()
        self._queue.clear()
        # They lead back here, and the cycle would keep the request until the garbage collector ran.
        self._on_room = self._on_close = lambda: None

    async def _send_queued(self) -> None:
        while self._queue:
            message = self._queue.popleft()
            try:
                await self._send(message)
            except OSError:
                pass  # ASGI lets a server raise this once the client has left, which `watch` reports.
            except Exception:
                # Nothing more can be sent, so the request would hold its slot and wait for room for ever.
                self._on_close()
                raise
            self._queued_bytes -= len(message.get("body", b""))
        self._sending = None
        self._on_room()
