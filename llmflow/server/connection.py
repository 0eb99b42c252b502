"""One HTTP connection, with a bound on what it holds and a deadline on every wait.

The application starts at the end of the head. The body's size and deadline are its to bound.
"""

import asyncio
import math
import time
from typing import Any

from twisted.protocols.basic import LineReceiver
from twisted.web.http import HTTPChannel

from llmflow.core import config
from llmflow.core.addresses import client_address
from llmflow.core.turns import bulk
from llmflow.server.head import Head, usual_head
from llmflow.server.open_connections import OpenConnections
from llmflow.server.refusals import refusal
from llmflow.server.request import HttpRequest
from llmflow.server.transport import READ_BYTES
from llmflow.server.websocket import WebSocket
from proxy.errors import ApiError, invalid, shutting_down
from proxy.limits import memory
from proxy.limits.memory import Allotment, Holder, Stage

# Twisted is slow on short lines and chunks. So it gets slices, and after so many others get a turn.
SLICE_BYTES = 4096
PIECES_AT_ONCE = 128
# Reading goes on behind a request, since that is how a disconnect is noticed, up to this much.
MAX_PIPELINED_BYTES = 16 * 1024
MAX_TRAILER_BYTES = 1024
# After an early answer, this much of a body is read and dropped so that the connection can be kept.
MAX_SKIPPED_BYTES = 1024 * 1024
# A refused client may still be sending. Closing before this much silence would reset it before it read why.
LINGER_SECONDS = 5
# What Python's objects for one header take.
HEADER_BYTES = 400
# Buffers up to this size are part of what any connection costs, which `max_connections` bounds.
UNCOUNTED_BYTES = 12 * 1024


class ClientConnection(HTTPChannel):
    requestFactory: Any = HttpRequest
    transport: Any
    _path: Any
    _transferDecoder: Any

    def __init__(self, factory: Any, connections: OpenConnections) -> None:
        super().__init__()
        self.factory, self.connections = factory, connections
        self.writable = asyncio.Event()
        self.writable.set()
        self.websocket: WebSocket | None = None
        self._limits = config.current().limits
        self.totalHeadersSize = self.MAX_LENGTH = self._limits.max_header_bytes
        self._read_deadline = time.monotonic() + self._limits.read_header_timeout
        self._write_deadline = self._linger_until = math.inf
        self._is_idle = self._is_closing = self._is_paused = self._waits_for_turn = self._waits_to_read = (
            False
        )
        # Received, and not yet parsed.
        self._backlog = b""
        self._head_bytes = self.pieces_this_turn = self._received_bytes = 0

    def connectionMade(self) -> None:
        super().connectionMade()
        self.connections.members.add(self)
        self.peer = memory.holder_at(client_address(self.transport.getPeer().host, {}, ()))
        self._place = Allotment(self.connections.account, self.peer, self.drop)
        self._buffers = Allotment(memory.account, self.peer, self._give_way)
        self.transport.on_buffering = self._count_buffers
        try:
            self._place.resize(1)
        except ApiError as error:
            self.drop(error)

    def connectionLost(self, reason: Any = None) -> None:
        self.connections.members.discard(self)
        self._let_go()
        self._transferDecoder = None
        if self.websocket:
            self.websocket.connectionLost(reason)

    def carry_websocket(self) -> None:
        """Takes the socket back from the WebSocket that Daphne has given it to, and passes its data on."""
        self.websocket, self.transport.protocol = self.transport.protocol, self
        self.requests.clear()
        self._handlingRequest = False

    # What it holds, and against whom that counts.

    def count_against(self, holder: Holder) -> None:
        self._place.move_to(holder)
        self._buffers.move_to(holder)
        # Those that have shown no key go first. None counts as running, or the account could make no spare
        # room, and would rank every connection again for each newcomer.
        self._place.stage = Stage.ARRIVING if holder[0] == memory.KEYLESS else Stage.WAITING

    def _count_buffers(self) -> None:
        if not self._buffers.give_way:
            return
        unsent = self.transport.unsent_bytes
        held = unsent + len(self._backlog) + len(self._buffer)
        held += self._head_bytes or _held_by_head(self._receivedHeaderSize, self._receivedHeaderCount)
        if self.requests:
            held += len(self.requests[0].unread)
        self._buffers.stage = Stage.RUNNING if unsent or self._handlingRequest else Stage.ARRIVING
        try:
            self._buffers.resize(held if held > UNCOUNTED_BYTES else 0)
        except ApiError as error:
            self._give_way(error)

    def _give_way(self, error: ApiError) -> None:
        if self._head_bytes and self.requests and not self.transport.has_unsent_data:
            self.refuse(error)
        else:
            self.drop(error)

    # Reading: idle, then the head, then the body as fast as the application takes it.

    def dataReceived(self, data: bytes) -> None:
        self._received_bytes += len(data)
        if self._is_closing:
            wanted = min(time.monotonic() + LINGER_SECONDS, self._linger_until)
            self._read_deadline = max(self._read_deadline, wanted)
        else:
            self._backlog += data
            self.read_on()
        if self._is_bulk and not (self._waits_to_read or self.websocket):
            self._waits_to_read = True
            self._set_paused(True)
            bulk.ask(self._place.holder).add_done_callback(self._read_again)

    def read_on(self) -> None:
        """Parses as much as is wanted, and reads from the socket only while little is left over."""
        self.pieces_this_turn = 0
        while self._backlog and self._wants_input:
            if self.pieces_this_turn >= PIECES_AT_ONCE:
                self._waits_for_turn = True
                asyncio.get_running_loop().call_soon(self._take_turn)
            else:
                self._parse_some()
        self._set_paused(len(self._backlog) > (MAX_PIPELINED_BYTES if self._handlingRequest else 0))
        self._count_buffers()

    @property
    def _is_bulk(self) -> bool:
        return not self._handlingRequest and max(self._received_bytes, self.length or 0) > READ_BYTES

    def _read_again(self, turn: object) -> None:
        self._waits_to_read = False
        self.read_on()

    def _take_turn(self) -> None:
        self._waits_for_turn = False
        self.read_on()

    @property
    def _wants_input(self) -> bool:
        if self._handlingRequest or self._waits_for_turn:
            return False
        # Otherwise a client that pipelines requests and never reads would pile their answers up.
        return self.requests[0].has_room if self.requests else self.writable.is_set()

    def _set_paused(self, paused: bool) -> None:
        if (paused := paused or self._waits_to_read) != self._is_paused:
            self._is_paused = paused
            (self.transport.pauseProducing if paused else self.transport.resumeProducing)()

    def _parse_some(self) -> None:
        data = self._backlog
        if self._is_idle:
            self._is_idle = False
            self._read_deadline = time.monotonic() + self._limits.read_header_timeout
            self.count_against(self.peer)
        if self.websocket:
            self._backlog = b""
            self.websocket.receive(data)
        elif not (self.requests or self._buffer) and (head := usual_head(data, self.totalHeadersSize)):
            self._backlog = data[head.size :]
            self._begin_usual_request(head)
        else:
            size = len(data) if self.length and not self.line_mode else SLICE_BYTES
            self._backlog = data[size:]
            LineReceiver.dataReceived(self, data[:size])

    def _begin_usual_request(self, head: Head) -> None:
        """Leaves the connection as Twisted would, had it read the head itself."""
        self.requests.append(request := HttpRequest(self))
        request.fields = head.fields
        self._command, self._path, self._version = b"POST", head.target, b"HTTP/1.1"
        self._maybeChooseTransferDecoder(b"Content-Length", head.content_length)
        self.setRawMode()
        self._start(request, _held_by_head(head.size, len(head.fields)))

    def lineReceived(self, line: bytes) -> None:
        self.pieces_this_turn += 1
        if self._receivedHeaderSize + len(line) > self.totalHeadersSize:
            self.lineLengthExceeded(line)
        elif line.startswith((b" ", b"\t")):
            # HTTP no longer allows a folded line, and a proxy in front may have taken it for a header.
            self._respondToBadRequestAndDisconnect()
        else:
            super().lineReceived(line)

    def lineLengthExceeded(self, line: bytes) -> None:
        message = f"Headers are limited to {self.totalHeadersSize} bytes."
        self.refuse(ApiError(431, "headers_too_large", message))

    def headerReceived(self, line: bytes) -> bool:
        try:
            return super().headerReceived(line)
        except ValueError:  # A length with more digits than Python will read.
            self._respondToBadRequestAndDisconnect()
            return False

    def _respondToBadRequestAndDisconnect(self) -> None:
        self.refuse(invalid(None, "The request is not well-formed HTTP/1.1."))

    def allHeadersReceived(self) -> None:
        request = self.requests[0]
        self.persistent = self.checkPersistence(request, self._version)
        if self.length is None:
            self._transferDecoder._maxTrailerHeadersSize = MAX_TRAILER_BYTES
        request.read_fields()
        self._start(request, _held_by_head(self._receivedHeaderSize, self._receivedHeaderCount))

    def _start(self, request: HttpRequest, head_bytes: int) -> None:
        self._read_deadline, self._head_bytes = math.inf, head_bytes
        if self.connections.draining:
            self.refuse(shutting_down())
        else:
            request.start(self._command, self._path, self._version, has_body=self.length != 0)

    def rawDataReceived(self, data: bytes) -> None:
        if self._handlingRequest or self.websocket:
            self._backlog = data + self._backlog
        else:
            super().rawDataReceived(data)

    def _finishRequestBody(self, data: bytes) -> None:
        if not self._is_closing:
            self._backlog = data + self._backlog
            self.allContentReceived()

    def allContentReceived(self) -> None:
        if self.connections.draining:
            self.refuse(shutting_down())
        if not self._is_closing:
            request = self.requests[0]
            super().allContentReceived()
            if request.is_finished:
                self._await_next_request()

    # Answering.

    def decide_persistence(self) -> bool:
        """Says whether another request may follow the answer that now begins."""
        if not self._handlingRequest:
            # A client that waits for 100 Continue may now send its body or not, and nothing tells which.
            is_unknown = self.length is None or self.requests[0].expects_continue
            if is_unknown or self._transferDecoder.contentLength > MAX_SKIPPED_BYTES:
                self.persistent = False
        return bool(self.persistent)

    def requestDone(self, request: Any) -> None:
        self._place.stage = Stage.ARRIVING
        if self._is_closing:
            return
        if not self.persistent:
            self._close(linger=bool(self._backlog) or not self._handlingRequest)
        elif self._handlingRequest:
            self._await_next_request()
        else:
            self._read_deadline = time.monotonic() + self._limits.read_timeout
        self.read_on()

    def _await_next_request(self) -> None:
        self.requests.clear()
        self._is_idle, self._handlingRequest, self._head_bytes = True, False, 0
        self._received_bytes = 0
        self._read_deadline = time.monotonic() + self._limits.idle_timeout
        self.setLineMode()

    def pauseProducing(self) -> None:
        """The transport calls this and `resumeProducing` as its buffer fills and empties."""
        if self.writable.is_set():
            self.writable.clear()
            self._write_deadline = time.monotonic() + self._limits.write_timeout

    def resumeProducing(self) -> None:
        self.writable.set()
        self._write_deadline = math.inf
        if self.requests:
            self.requests[0].on_room()
        self.read_on()

    @property
    def is_answering(self) -> bool:
        return (self._handlingRequest and not self._is_closing) or self.transport.has_unsent_data

    # Giving up.

    def begin_drain(self) -> None:
        """A WebSocket has no end to wait for. Its page will connect again, to a process that stays."""
        if self.websocket:
            self.websocket.go_away()

    def is_overdue(self, now: float) -> bool:
        return now > self._read_deadline or now > self._write_deadline

    def expire(self) -> None:
        if self.transport.has_unsent_data:
            self.drop()
        elif self.requests:
            self.refuse(ApiError(408, "request_timeout", "The request did not arrive in time."))
        else:
            self._close(linger=False)

    def refuse(self, error: ApiError) -> None:
        """Answers in the application's place, and ignores whatever else the client sends."""
        if self._is_closing:
            return
        if self.requests and self.requests[0].has_answered and not self.requests[0].is_finished:
            # An orderly close could pass for the end of the answer.
            self.drop()
        else:
            self._write_refusal(error)
            self._close(linger=True)

    def drop(self, error: ApiError | None = None) -> None:
        """Resets the connection. The client may or may not get to read the error first."""
        self._buffers.close()
        if error and self.requests:
            self._write_refusal(error)
        self._let_go()
        self.transport.abortConnection()

    def _write_refusal(self, error: ApiError) -> None:
        request = self.requests[0] if self.requests else HttpRequest(self)
        if not request.has_answered:
            request.has_answered = True
            self.transport.write(refusal(error, getattr(self, "_path", request.target), request.origin))

    def _close(self, *, linger: bool) -> None:
        self._stop_serving()
        now, limits = time.monotonic(), self._limits
        self._linger_until = now + limits.read_timeout
        self._read_deadline = now + (
            limits.write_timeout if self.transport.has_unsent_data else LINGER_SECONDS
        )
        self.transport.unregisterProducer()
        if linger:
            self._set_paused(False)
            self.transport.loseWriteConnection()
        else:
            self.transport.loseConnection()

    def _stop_serving(self) -> None:
        self._is_closing, self._backlog, self._head_bytes = True, b"", 0
        self._place.stage = Stage.ARRIVING
        self.clearLineBuffer()
        self.writable.set()
        while self.requests:
            self.requests.pop().abandon()

    def _let_go(self) -> None:
        self._stop_serving()
        self._place.close()
        self._buffers.close()


def _held_by_head(size: int, headers: int) -> int:
    return size + headers * HEADER_BYTES
