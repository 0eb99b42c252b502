"""One HTTP/1.1 connection to an engine. llhttp does the parsing; this only hands on what it finds."""

import asyncio
from collections.abc import Callable
from typing import cast

import httptools

from llmflow.core.config.values import Network
from llmflow.core.turns import bulk

MAX_HEADER_BYTES = 64 * 1024
# After a read of this size, others get a turn. uvloop would go on to read megabytes.
BULK_BYTES = 32 * 1024

# Is given each piece of a body, and returns whether it has had all that it wants.
Receiver = Callable[[bytes], bool]


class EngineConnection(asyncio.Protocol):
    response: "Response | None" = None
    idle_since = 0.0
    # Those that its address was checked against.
    networks: tuple[Network, ...] | None = None

    def __init__(self, on_lost: Callable[["EngineConnection"], object]) -> None:
        self._on_lost = on_lost

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.response:
            self.response.feed(data)
        else:
            # Nothing was asked. Kept, this would be taken for the answer to somebody's next request.
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._on_lost(self)
        if self.response:
            self.response.end_of_input(cleanly=error is None)


class Response:
    """An answer as it arrives. Waiting for it raises `ConnectionError` if it breaks off or is not HTTP."""

    def __init__(
        self, connection: EngineConnection, on_reusable: Callable[[EngineConnection], object]
    ) -> None:
        self.status_code = 0
        self.retry_after: float | None = None
        self.is_complete = False
        # Whose turns its large reads take.
        self.person = ""
        self._connection, self._on_reusable = connection, on_reusable
        self._unread: list[bytes] = []
        # The parser calls this for every token.
        self.on_body = self._unread.append
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._header_bytes = 0
        self._receiver: Receiver | None = None
        self._is_framed = self._may_reuse = self._is_broken = self.is_paused = self._waits_for_turn = False
        self._is_chunked = self._is_llamacpp = False
        self._waiter: asyncio.Future[None] | None = None
        connection.response = self

    @property
    def is_success(self) -> bool:
        return 200 <= self.status_code < 300

    async def wait_for_headers(self) -> None:
        while not self.status_code:
            await self._more()

    async def pass_body_to(self, receiver: Receiver) -> None:
        """Calls the receiver from the socket's own callback, so that no piece has to wake a task.

        Returns at the end of the body, or when the receiver has had enough. Raises what the receiver raises.
        """
        if (self._unread and receiver(self._take_unread())) or self.is_complete:
            return
        self._receiver = receiver
        try:
            await self._more()
        finally:
            self._receiver = self._waiter = None

    def set_paused(self, paused: bool) -> None:
        """While it is paused nothing is read, so the engine has to wait."""
        if paused != self.is_paused:
            self.is_paused = paused
            self._follow_pauses()

    def _take_turn(self, turn: object) -> None:
        self._waits_for_turn = False
        self._follow_pauses()

    def _follow_pauses(self) -> None:
        transport = self._connection.transport
        if self._connection.response is self and not transport.is_closing():
            (
                transport.pause_reading
                if self.is_paused or self._waits_for_turn
                else transport.resume_reading
            )()

    def close(self) -> None:
        """Before the answer is complete this drops the connection, which is how an engine is told to stop."""
        connection, transport = self._connection, self._connection.transport
        if connection.response is not self:
            return
        connection.response = self._parser = None
        is_clean = self._may_reuse and not self._unread and not transport.get_write_buffer_size()
        if is_clean and not transport.is_closing():
            if self.is_paused or self._waits_for_turn:
                transport.resume_reading()
            self._on_reusable(connection)
        else:
            transport.abort()

    def _more(self) -> asyncio.Future[None]:
        if self._is_broken:
            raise _broken_off()
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _take_unread(self) -> bytes:
        data = b"".join(self._unread)
        self._unread.clear()
        return data

    def _hand_on(self) -> None:
        # Cancelling a task cancels its future at once, so no piece follows a reclaim or a timeout.
        if not (waiter := self._waiter) or waiter.done():
            return
        if not self._receiver:
            waiter.set_result(None)
            return
        try:
            if (self._unread and self._receiver(self._take_unread())) or self.is_complete:
                waiter.set_result(None)
            elif self._is_broken:
                waiter.set_exception(_broken_off())
        except Exception as error:
            waiter.set_exception(error)

    # The connection calls these.

    def feed(self, data: bytes) -> None:
        try:
            if self._parser:
                self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._break()
        # The parser keeps a header until its end, and headers may also follow the last chunk.
        self._header_bytes = 0 if self._unread else self._header_bytes + len(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self._break()
        self._hand_on()
        if len(data) >= BULK_BYTES and not (self.is_complete or self._waits_for_turn):
            self._waits_for_turn = True
            self._follow_pauses()
            bulk.ask([self.person]).add_done_callback(self._take_turn)

    def end_of_input(self, cleanly: bool) -> None:
        # A body with neither a length nor chunks runs to the end of the connection.
        self.is_complete |= cleanly and bool(self.status_code) and not self._is_framed and not self._is_broken
        self._is_broken = True
        self._hand_on()

    def _break(self) -> None:
        self._is_broken, self._may_reuse = True, False
        self._connection.transport.abort()

    # The parser calls these.

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise ConnectionError("a second answer to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) in (b"content-length", b"transfer-encoding"):
            self._is_framed, self._is_chunked = True, name == b"transfer-encoding"
        elif name == b"server":
            self._is_llamacpp = value == b"llama.cpp"
        elif name == b"retry-after" and value.strip().isdigit():
            self.retry_after = float(value)

    def on_headers_complete(self) -> None:
        # An interim answer, such as 100 Continue, is passed over.
        if self._parser and (status := self._parser.get_status_code()) >= 200:
            self.status_code = status
        else:
            self._is_framed = False

    def on_message_complete(self) -> None:
        if self._parser and self.status_code:
            self.is_complete = True
            # A server may refuse a request without reading its body, and take that for the start of the next.
            self._may_reuse = self.is_success and self._parser.should_keep_alive()
            # llama.cpp says that it will keep the connection, and closes it just after a stream.
            self._may_reuse &= not (self._is_llamacpp and self._is_chunked)


def _broken_off() -> ConnectionError:
    return ConnectionError("the engine's answer broke off")
