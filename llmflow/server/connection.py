"""One HTTP connection, with a bound on every size and a deadline on every wait."""

import asyncio
import math
import time
from http import HTTPStatus
from typing import Any

from twisted.web.http import HTTPChannel

from accounts.middleware import new_request_id
from llmflow import config
from llmflow.server.request import Request
from proxy.endpoints import dialect_for
from proxy.errors import ApiError, body_too_large, shutting_down

# Bodies are held in memory, since a prompt must not reach the disk. Together, those still
# arriving may take this many times `max_body_bytes`; small ones are always let in.
UPLOADS_AT_ONCE = 32
SMALL_BODY_BYTES = 64 * 1024
# A refused client may still be sending. Closing at once would reset it before it read why.
LINGER_SECONDS = 5


class Connections:
    """All open HTTP connections."""

    def __init__(self) -> None:
        self.members: set[Connection] = set()
        self.upload_bytes = 0
        self.draining = False

    def enforce_deadlines(self) -> None:
        now = time.monotonic()
        for connection in [member for member in self.members if member.is_overdue(now)]:
            connection.expire()

    @property
    def are_busy(self) -> bool:
        return any(member.is_answering for member in self.members)


class Connection(HTTPChannel):
    requestFactory: Any = Request
    transport: Any

    def __init__(self, factory: Any, connections: Connections) -> None:
        super().__init__()
        self.factory = factory
        self.writable = asyncio.Event()
        self.writable.set()
        self._connections = connections
        self._limits = config.current().limits
        self.totalHeadersSize = self.MAX_LENGTH = self._limits.max_header_bytes
        self._read_deadline = time.monotonic() + self._limits.read_header_timeout
        self._write_deadline = math.inf
        self._idle = self._refused = False
        self._body_bytes = 0

    def connectionMade(self) -> None:
        super().connectionMade()
        self._connections.members.add(self)

    def connectionLost(self, reason: Any = None) -> None:
        self.forget()
        super().connectionLost(reason)

    def forget(self) -> None:
        self._connections.members.discard(self)
        self._release_upload()
        self.writable.set()

    # Reading: idle, then headers, then the body, each against its own deadline.

    def dataReceived(self, data: bytes) -> None:
        if self._idle:
            self._idle = False
            self._read_deadline = time.monotonic() + self._limits.read_header_timeout
        if not self._refused:
            super().dataReceived(data)

    def lineReceived(self, line: bytes) -> None:
        if self._receivedHeaderSize + len(line) > self.totalHeadersSize:
            self.lineLengthExceeded(line)
        elif not self._refused:
            super().lineReceived(line)

    def lineLengthExceeded(self, line: bytes) -> None:
        self._refuse(
            ApiError(431, "headers_too_large", f"Headers are limited to {self.totalHeadersSize} bytes.")
        )

    def expect_body(self, declared_bytes: int) -> bool:
        self._idle = False
        self._read_deadline = time.monotonic() + self._limits.read_timeout
        if declared_bytes > self._limits.max_body_bytes:
            self._refuse(body_too_large(self._limits.max_body_bytes))
        return not self._refused

    def accept_body(self, size: int) -> bool:
        self._body_bytes += size
        self._connections.upload_bytes += size
        limit = self._limits.max_body_bytes
        if self._body_bytes > limit:
            self._refuse(body_too_large(limit))
        elif self._body_bytes > SMALL_BODY_BYTES and self._connections.upload_bytes > UPLOADS_AT_ONCE * limit:
            self._refuse(ApiError(503, "overloaded", "Too many large requests are arriving. Try again."))
        return not self._refused

    def allContentReceived(self) -> None:
        if self._connections.draining:
            self._refuse(shutting_down())
        if not self._refused:
            self._release_upload()
            self._read_deadline = math.inf
            super().allContentReceived()

    def requestDone(self, request: Any) -> None:
        self._idle = True
        self._read_deadline = time.monotonic() + self._limits.idle_timeout
        super().requestDone(request)

    def _release_upload(self) -> None:
        self._connections.upload_bytes -= self._body_bytes
        self._body_bytes = 0

    # Writing: the transport calls these as its buffer fills and empties.

    def pauseProducing(self) -> None:
        super().pauseProducing()
        if self.writable.is_set():
            self.writable.clear()
            self._write_deadline = time.monotonic() + self._limits.write_timeout

    def resumeProducing(self) -> None:
        super().resumeProducing()
        self.writable.set()
        self._write_deadline = math.inf

    @property
    def is_answering(self) -> bool:
        return self._handlingRequest or self.transport.has_unsent_data

    # Giving up.

    def is_overdue(self, now: float) -> bool:
        return now > self._read_deadline or now > self._write_deadline

    def expire(self) -> None:
        if not self.writable.is_set() or self.transport.disconnecting or self._refused:
            self.transport.abortConnection()
        elif self.requests:
            self._refuse(ApiError(408, "request_timeout", "The request did not arrive in time."))
        else:
            self.loseConnection()

    def _refuse(self, error: ApiError) -> None:
        """Answers a request that will never reach the application, and ignores the rest of it."""
        if self._refused:
            return
        self._refused = True
        self._read_deadline = time.monotonic() + LINGER_SECONDS
        path = getattr(self, "_path", b"").partition(b"?")[0].decode("latin-1")
        body = dialect_for(path).error_body(error)
        headers = [
            (b"Content-Type", b"application/json"),
            (b"Content-Length", b"%d" % len(body)),
            (b"Connection", b"close"),
            (b"X-Request-Id", new_request_id().encode()),
            *error.headers().items(),
        ]
        self.writeHeaders(
            b"HTTP/1.1", b"%d" % error.status, HTTPStatus(error.status).phrase.encode(), headers
        )
        self.write(body)
        if self.requests and self.requests[-1].content:
            self.requests[-1].content.close()
        self._release_upload()
        self.transport.loseWriteConnection()
