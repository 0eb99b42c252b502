"""One request and its response, in ASGI's terms."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, MutableMapping
from typing import Any

from llmflow.core.addresses import client_address
from llmflow.core.config import Config
from llmflow.core.request_ids import new_request_id
from proxy.errors import OPENAI, ApiError, ClientGone, Dialect, body_too_large
from proxy.interrupts import Interruptible

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Any], Awaitable[None]]

# The ASGI extension of a server that calls the application only once it has the whole body.
BODY_HAS_ARRIVED = "llmflow.body_has_arrived"
# A large answer goes out in pieces, so that a slow reader can be told from one that has stopped.
PIECE_BYTES = 256 * 1024
STREAM_HEADERS = {
    b"content-type": b"text/event-stream; charset=utf-8",
    b"cache-control": b"no-cache",
    b"x-accel-buffering": b"no",
}


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, config: Config, now: float) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.config = config
        self.arrived_at = now
        self.request_id = new_request_id()
        self.dialect: Dialect = OPENAI
        self.response_headers = {b"x-request-id": self.request_id.encode()}
        self.streaming = False
        # Whether any of the answer has gone to the client. A heartbeat is no part of the answer.
        self.answered = False
        self._started = False
        self._receive, self._send = receive, send
        self._body_has_arrived = BODY_HAS_ARRIVED in scope.get("extensions", ())
        self._headers: list[tuple[bytes, bytes]] = scope["headers"]
        forwarded_for = self.header(b"x-forwarded-for") if config.trusted_proxies else ""
        self.client = client_address((scope.get("client") or [""])[0], forwarded_for, config.trusted_proxies)

    def speak(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.response_headers[dialect.request_id_header] = self.request_id.encode()

    def header(self, name: bytes) -> str:
        return b",".join([value for key, value in self._headers if key == name]).decode("latin-1")

    async def read_body(self) -> bytes:
        limits = self.config.limits
        if self._body_has_arrived:
            return await self._read_pieces(limits.max_body_bytes)
        try:
            async with asyncio.timeout(limits.read_timeout):
                return await self._read_pieces(limits.max_body_bytes)
        except TimeoutError:
            raise ApiError(408, "request_timeout", "The request did not arrive in time.") from None

    async def _read_pieces(self, limit: int) -> bytes:
        pieces, size = [], 0
        while True:
            if (message := await self._receive())["type"] == "http.disconnect":
                raise ClientGone
            pieces.append(message.get("body", b""))
            if (size := size + len(pieces[-1])) > limit:
                raise body_too_large(limit)
            if not message.get("more_body"):
                return b"".join(pieces)

    @contextlib.contextmanager
    def while_connected(self) -> Iterator[None]:
        """Ends the block as soon as the client leaves or `max_request_duration` is up."""
        with Interruptible() as block:
            watcher = asyncio.create_task(self._watch(block))
            try:
                yield
            finally:
                watcher.cancel()

    async def _watch(self, block: Interruptible) -> None:
        limit = self.config.limits.max_request_duration
        try:
            await asyncio.wait_for(self._receive(), limit)
        except TimeoutError:
            message = f"The request ran for longer than the gateway's limit of {limit:g} s. Ask for less."
            block.interrupt(ApiError(504, "request_timeout", message, should_retry=False))
        else:
            block.interrupt(ClientGone())

    async def stream(self, events: bytes) -> None:
        self.answered = True
        await self._write_stream(events, more=True)

    async def heartbeat(self) -> None:
        await self._write_stream(b": keep-alive\n\n", more=True)

    async def end_stream(self, events: bytes) -> None:
        await self._write_stream(events, more=False)

    async def _write_stream(self, data: bytes, *, more: bool) -> None:
        if not self.streaming:
            self.streaming = True
            await self._start(200, STREAM_HEADERS)
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def respond(self, status: int, body: bytes) -> None:
        await self._start(
            status, {b"content-type": b"application/json", b"content-length": b"%d" % len(body)}
        )
        for start in range(0, len(body) or 1, PIECE_BYTES):
            end = start + PIECE_BYTES
            await self._send(
                {"type": "http.response.body", "body": body[start:end], "more_body": end < len(body)}
            )

    async def respond_empty(self) -> None:
        await self._start(204, {})
        await self._send({"type": "http.response.body"})

    async def fail(self, error: ApiError) -> None:
        """Says nothing in the middle of a plain answer, whose length will show that it broke off."""
        if self.streaming:
            await self.end_stream(self.dialect.error_event(error))
        elif not self._started:
            self.response_headers |= error.headers()
            await self.respond(error.status, self.dialect.error_body(error))

    async def _start(self, status: int, content_headers: dict[bytes, bytes]) -> None:
        self._started = True
        headers = [*content_headers.items(), *self.response_headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
