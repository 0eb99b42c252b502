"""One HTTP/1.1 connection to an engine. llhttp does the parsing; this only hands on what it finds."""

import asyncio
from collections.abc import Callable
from typing import cast

import httptools

MAX_HEADER_BYTES = 64 * 1024
# With this much unread, the engine has to wait for the client.
MAX_UNREAD_BYTES = 256 * 1024


class Connection(asyncio.Protocol):
    response: "Response | None" = None
    idle_since = 0.0

    def __init__(self, on_lost: Callable[["Connection"], object]) -> None:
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

    def __init__(self, connection: Connection, on_reusable: Callable[[Connection], object]) -> None:
        self.status_code = 0
        self.is_complete = False
        self._connection, self._on_reusable = connection, on_reusable
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._unread: list[bytes] = []
        self._unread_bytes = self._header_bytes = 0
        self._is_framed = self._may_reuse = self._is_broken = False
        self._waiter: asyncio.Future[None] | None = None
        connection.response = self

    @property
    def is_success(self) -> bool:
        return 200 <= self.status_code < 300

    async def wait_for_headers(self) -> None:
        while not self.status_code:
            await self._more()

    async def read(self) -> bytes:
        """All of the body that has come and not been read, waiting if there is none. Empty at its end."""
        while not self._unread and not self.is_complete:
            await self._more()
        data = b"".join(self._unread)
        if self._unread_bytes > MAX_UNREAD_BYTES and not self._connection.transport.is_closing():
            self._connection.transport.resume_reading()
        self._unread, self._unread_bytes = [], 0
        return data

    def close(self) -> None:
        """Before the answer is complete this drops the connection, which is how an engine is told to stop."""
        connection, transport = self._connection, self._connection.transport
        if connection.response is not self:
            return
        connection.response = self._parser = None
        is_clean = self._may_reuse and not self._unread and not transport.get_write_buffer_size()
        if is_clean and not transport.is_closing():
            self._on_reusable(connection)
        else:
            transport.abort()

    def _more(self) -> asyncio.Future[None]:
        if self._is_broken:
            raise ConnectionError("the engine's answer broke off")
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    # From the connection.

    def feed(self, data: bytes) -> None:
        try:
            if self._parser:
                self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._break()
        if not self.status_code:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self._break()
        elif self._unread_bytes > MAX_UNREAD_BYTES and not self._is_broken:
            self._connection.transport.pause_reading()
        self._wake()

    def end_of_input(self, cleanly: bool) -> None:
        # A body with neither a length nor chunks runs to the end of the connection.
        self.is_complete |= cleanly and bool(self.status_code) and not self._is_framed and not self._is_broken
        self._is_broken = True
        self._wake()

    def _break(self) -> None:
        self._is_broken, self._may_reuse = True, False
        self._connection.transport.abort()

    # From the parser.

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise ConnectionError("a second answer to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._is_framed = self._is_framed or name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        # An interim answer, such as 100 Continue, is passed over.
        if self._parser and (status := self._parser.get_status_code()) >= 200:
            self.status_code = status

    def on_body(self, data: bytes) -> None:
        self._unread.append(data)
        self._unread_bytes += len(data)

    def on_message_complete(self) -> None:
        if self._parser and self.status_code:
            self.is_complete = True
            # A server may refuse a request without reading its body, and take that for the start of the next.
            self._may_reuse = self.is_success and self._parser.should_keep_alive()
