"""One HTTP connection, with a bound on every size and a deadline on every wait."""

import asyncio
import math
import time
from http import HTTPStatus
from typing import Any

from twisted.web.http import HTTPChannel

from llmflow.core import config
from llmflow.core.request_ids import new_request_id
from llmflow.server.head import Head, usual_head
from llmflow.server.request import HttpRequest
from llmflow.server.websocket import WebSocket
from proxy.endpoints import error_format_for
from proxy.errors import ApiError, body_too_large, invalid, shutting_down
from proxy.http import cors, routing

# Bodies are held in memory, since a prompt must not reach the disk. Together, those still
# arriving may take this many times `max_body_bytes`; small ones are always let in.
UPLOADS_AT_ONCE = 32
SMALL_BODY_BYTES = 64 * 1024
# A refused client may still be sending. Closing at once would reset it before it read why.
LINGER_SECONDS = 5


class OpenConnections:
    """All open connections."""

    def __init__(self) -> None:
        self.members: set[ClientConnection] = set()
        self.upload_bytes = 0
        self.draining = False

    async def enforce_deadlines(self) -> None:
        now = time.monotonic()
        for connection in [member for member in self.members if member.is_overdue(now)]:
            connection.expire()

    def drain(self) -> None:
        """A WebSocket has no end to wait for. Its page will connect again, to a process that stays."""
        self.draining = True
        for websocket in [member.websocket for member in self.members if member.websocket]:
            websocket.go_away()

    @property
    def are_busy(self) -> bool:
        return any(member.is_answering for member in self.members)


class ClientConnection(HTTPChannel):
    requestFactory: Any = HttpRequest
    transport: Any
    _path: Any

    def __init__(self, factory: Any, connections: OpenConnections) -> None:
        super().__init__()
        self.factory = factory
        self.writable = asyncio.Event()
        self.writable.set()
        self.websocket: WebSocket | None = None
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
        self._connections.members.discard(self)
        self._release_upload()
        self.writable.set()
        super().connectionLost(reason)
        if self.websocket:
            self.websocket.connectionLost(reason)

    def carry_websocket(self) -> None:
        """Takes the socket back from the WebSocket that Daphne has given it to, and passes its data on."""
        self.websocket, self.transport.protocol = self.transport.protocol, self
        self.requests.clear()
        self._handlingRequest = False

    # Reading: idle, then headers, then the body, each against its own deadline.

    def dataReceived(self, data: bytes) -> None:
        if self._idle:
            self._idle = False
            self._read_deadline = time.monotonic() + self._limits.read_header_timeout
        if self.websocket:
            self.websocket.receive(data)
            return
        if self._is_between_requests and (head := usual_head(data, self.totalHeadersSize)):
            self._begin_request(head)
            data = data[head.size :]
        if not self._refused:
            super().dataReceived(data)

    @property
    def _is_between_requests(self) -> bool:
        return bool(self.line_mode and self.persistent) and not (
            self.requests or self._buffer or self._refused
        )

    def _begin_request(self, head: Head) -> None:
        """Leaves the connection as Twisted would, had it read the head itself."""
        self.requests.append(request := HttpRequest(self))
        request.fields = head.fields
        self._command, self._path, self._version = b"POST", head.target, b"HTTP/1.1"
        self._maybeChooseTransferDecoder(b"Content-Length", head.content_length)
        request.gotLength(self.length)
        self.setRawMode()

    def lineReceived(self, line: bytes) -> None:
        if self._receivedHeaderSize + len(line) > self.totalHeadersSize:
            self.lineLengthExceeded(line)
        elif not self._refused:
            super().lineReceived(line)

    def lineLengthExceeded(self, line: bytes) -> None:
        self._refuse(
            ApiError(431, "headers_too_large", f"Headers are limited to {self.totalHeadersSize} bytes.")
        )

    def headerReceived(self, line: bytes) -> bool:
        try:
            return super().headerReceived(line)
        except ValueError:  # A length with more digits than Python will read.
            self._respondToBadRequestAndDisconnect()
            return False

    def _respondToBadRequestAndDisconnect(self) -> None:
        self._refuse(invalid(None, "The request is not well-formed HTTP/1.1."))

    def rawDataReceived(self, data: bytes) -> None:
        if self.websocket:
            self.websocket.receive(data)
        elif self._handlingRequest:
            self._keep_for_later(data)
        else:
            super().rawDataReceived(data)

    def _keep_for_later(self, pipelined: bytes) -> None:
        # Twisted would go on reading without limit from a client that is itself not reading.
        self._dataBuffer = [b"".join([*self._dataBuffer, pipelined])]
        if len(self._dataBuffer[0]) > self._optimisticEagerReadSize:
            self.transport.pauseProducing()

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
        if self.requests:
            self.requests[0].on_room()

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
        self._write_refusal(error)
        if self.requests and self.requests[-1].content:
            self.requests[-1].content.close()
        self._release_upload()
        self.transport.loseWriteConnection()

    def _write_refusal(self, error: ApiError) -> None:
        path = getattr(self, "_path", b"").partition(b"?")[0].decode("latin-1")
        error_format = error_format_for(path)
        body = error_format.error_body(error)
        headers = {
            b"content-type": b"application/json",
            b"content-length": b"%d" % len(body),
            b"connection": b"close",
            **dict.fromkeys([b"x-request-id", error_format.request_id_header], new_request_id().encode()),
            **error.headers(),
        }
        if routing.handles(path):
            origin = (self.requests[-1].getHeader(b"origin") or b"").decode("latin-1")
            headers |= cors.headers_for(origin, config.current().cors.origins)
        phrase = HTTPStatus(error.status).phrase.encode()
        self.writeHeaders(b"HTTP/1.1", b"%d" % error.status, phrase, list(headers.items()))
        self.write(body)
