"""One HTTP request, between Twisted's parser and the ASGI application.

Daphne's request keeps a whole body before the application starts, and is itself kept for a second after
its end. This one leaves only WebSocket upgrades to it.
"""

import asyncio
import contextvars
import logging
import re
from collections.abc import Callable, Collection
from functools import cached_property
from http import HTTPStatus
from io import BytesIO
from typing import Any
from urllib.parse import unquote

from daphne.http_protocol import WebRequest
from twisted.web.http import NO_BODY_CODES
from twisted.web.http_headers import Headers

from llmflow.core.turns import Turns
from llmflow.server.head import Fields
from proxy.errors import internal_error
from proxy.http import routing
from proxy.http.key_headers import find_secret
from proxy.http.request import ARRIVAL, Message
from proxy.http.writers import DIRECT_WRITES
from proxy.limits.memory import Holder

logger = logging.getLogger(__name__)

# With more of the body than this waiting for the application, the client has to wait too.
MAX_UNREAD_BYTES = 64 * 1024

# For the work that follows the end of a head or of a body. Thousands of connections can send theirs at once.
arrivals = Turns(6)

_UNSAFE_IN_HEADER = re.compile(rb"[\r\n\0]")
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


class HttpRequest:
    target = b""
    body_has_arrived = expects_continue = False
    # Whether any of an answer has been written, and whether all of it has.
    has_answered = is_finished = False
    _head = b""
    _is_upgrade = _body_is_read = _response_started = False
    _changed: asyncio.Event | None = None
    _turn: asyncio.Future[None] | None = None

    def __init__(self, connection: Any, *twisteds_arguments: object) -> None:
        # None once the answer is complete, or the client has gone.
        self._connection = connection
        self.fields: Fields = []
        self.unread = bytearray()
        self.on_room = self._on_close = _do_nothing

    # From the client. The names in camel case are those that Twisted's parser uses.

    @cached_property
    def requestHeaders(self) -> Headers:
        return Headers()

    @cached_property
    def responseHeaders(self) -> Headers:
        return Headers()

    @property
    def origin(self) -> bytes:
        return self.requestHeaders.getRawHeaders(b"origin", [b""])[-1]

    def read_fields(self) -> None:
        """Takes the headers from Twisted, for a head that it has read."""
        # An underscore would read as a hyphen in Django, and so could forge a proxy's header.
        self.fields = [
            (name.lower(), value)
            for name, values in self.requestHeaders.getAllRawHeaders()
            for value in values
            if b"_" not in name
        ]
        self.expects_continue = self._first(b"expect") == b"100-continue"

    def _first(self, wanted: bytes) -> bytes:
        return next((value for name, value in self.fields if name == wanted), b"").lower()

    def start(self, method: bytes, target: bytes, version: bytes, *, has_body: bool) -> None:
        self._method, self.target, self._version = method, target, version
        self.expects_continue &= version == b"HTTP/1.1"
        scope = self._scope()
        if method == b"GET" and not has_body and self._first(b"upgrade") == b"websocket":
            # The inference API answers a handshake itself, with a status that Daphne could not send.
            self._is_upgrade = not routing.handles(scope["path"])
        if not self._is_upgrade:
            # This may be called from an earlier request's task, whose context must not be inherited.
            task = asyncio.create_task(self._run(self._connection, scope), context=contextvars.Context())
            self._connection.connections.tasks.add(task)

    def _scope(self) -> dict[str, Any]:
        path, _, query = self.target.partition(b"?")
        client, server = self._connection.getPeer(), self._connection.getHost()
        # Twisted has checked that the method and the version are ASCII.
        return {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": self._version.decode().removeprefix("HTTP/"),
            "method": self._method.decode(),
            "scheme": "http",
            "path": unquote(path.decode("latin-1")),
            "raw_path": path,
            # Daphne takes this from a header, whoever sent it.
            "root_path": "",
            "query_string": query,
            "headers": self.fields,
            "client": (client.host, client.port),
            "server": (server.host, server.port),
            "extensions": {ARRIVAL: {"arrival": self}, DIRECT_WRITES: {"writer": self}},
        }

    async def _run(self, connection: Any, scope: dict[str, Any]) -> None:
        try:
            await self._take_turn()
            if self._connection:
                await connection.factory.server.application(scope, self._receive, self._send)
        except Exception:
            logger.exception("the application failed")
        finally:
            connection.connections.tasks.discard(asyncio.current_task())
            if self._connection:
                connection.refuse(internal_error())

    async def _take_turn(self) -> None:
        """The key has not been checked yet, but it tells the clients at one address apart."""
        if self._connection and not arrivals.take_if_free():
            self._turn = arrivals.ask([self._connection.peer, find_secret(self.fields)])
            await self._turn

    def handleContentChunk(self, data: bytes) -> None:
        if self._connection:
            self._connection.pieces_this_turn += 1
            self.unread += data
            self.expects_continue = False
            self._wake()

    def requestReceived(self, *line: bytes) -> None:
        self.body_has_arrived = True
        self._wake()
        if self._is_upgrade:
            self._upgrade()

    @property
    def has_room(self) -> bool:
        return len(self.unread) < MAX_UNREAD_BYTES

    def count_against(self, holder: Holder) -> None:
        if self._connection:
            self._connection.count_against(holder)

    async def _receive(self) -> Message:
        while self._connection:
            if self.unread or (self.body_has_arrived and not self._body_is_read):
                body, self._body_is_read = bytes(self.unread), self.body_has_arrived
                self.unread.clear()
                self._connection.read_on()
                return {"type": "http.request", "body": body, "more_body": not self._body_is_read}
            if self.expects_continue and not self.body_has_arrived and not self._response_started:
                # Only now, so that a request which is refused on its headers is never asked for its body.
                self.expects_continue = False
                self._connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                continue
            was_arriving = not self.body_has_arrived
            await self._wait_for_change()
            if was_arriving and self.body_has_arrived:
                await self._take_turn()
        return {"type": "http.disconnect"}

    async def wait_for_close(self) -> None:
        while self._connection:
            await self._wait_for_change()

    async def _wait_for_change(self) -> None:
        self._changed = self._changed or asyncio.Event()
        await self._changed.wait()

    def _wake(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None

    def _upgrade(self) -> None:
        connection, self._connection = self._connection, None
        daphnes = WebRequest(connection)
        daphnes.requestHeaders, daphnes.content = self.requestHeaders, BytesIO()
        # We have no subprotocols, and Daphne fails on a name that is not ASCII.
        for name in (b"Daphne-Root-Path", b"Sec-WebSocket-Protocol"):
            self.requestHeaders.removeHeader(name)
        # If Daphne refuses the handshake, it does so in the middle of Twisted's parsing.
        connection.persistent = False
        daphnes.requestReceived(self._method, self.target, self._version)
        if daphnes.transport is None:  # Daphne has handed the socket to a WebSocket.
            connection.carry_websocket()

    # To the client. The next four methods make this a `proxy.http.writers.Writer`.

    def watch(self, on_room: Callable[[], None], on_close: Callable[[], None]) -> None:
        if self._connection:
            self.on_room, self._on_close = on_room, on_close
        else:
            asyncio.get_running_loop().call_soon(on_close)

    def write_head(self, status: int, headers: Collection[tuple[bytes, bytes]]) -> None:
        if not self._connection:
            return
        if self._response_started:
            raise ValueError("a response has only one head")
        lines = list(map(b": ".join, headers))
        if _UNSAFE_IN_HEADER.search(b"".join(lines)):
            raise ValueError("a response header holds a line break")
        self._has_body = self._method != b"HEAD" and status not in NO_BODY_CODES
        if not self._connection.decide_persistence():
            lines.append(b"connection: close")
        has_length = b"content-length" in [name.lower() for name, _ in headers]
        self._in_chunks = self._has_body and not has_length and self._version == b"HTTP/1.1"
        if self._in_chunks:
            lines.append(b"transfer-encoding: chunked")
        first_line = b"HTTP/1.1 %d %b" % (status, _PHRASES.get(status, b"Unknown"))
        self._head, self._response_started = b"\r\n".join([first_line, *lines, b"\r\n"]), True

    def write_body(self, body: bytes, more: bool) -> bool:
        """The head, the data and the terminator go out in one write, and so in one packet."""
        if not (connection := self._connection):
            return True
        if not self._response_started:
            raise ValueError("a response begins with its head")
        if self._in_chunks:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + (b"" if more else b"0\r\n\r\n")
        elif not self._has_body:
            body = b""
        if self._head:
            body, self._head, self.has_answered = self._head + body, b"", True
        connection.transport.write(body)
        if not more:
            self.is_finished = True
            self._end()
            connection.requestDone(self)
        return not self._connection or connection.writable.is_set()

    async def drain(self) -> None:
        if self._connection and not self._connection.writable.is_set():
            await self._connection.writable.wait()

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.write_head(message["status"], list(message.get("headers", ())))
        elif message["type"] == "http.response.body":
            self.write_body(message.get("body", b""), message.get("more_body", False))
        else:
            raise ValueError(f"{message['type']} is no part of a response")
        await self.drain()

    def abandon(self) -> None:
        """Tells the application that nobody is listening."""
        # Not at once: this may be the request's own task, which cannot be interrupted while it runs.
        asyncio.get_running_loop().call_soon(self._on_close)
        self._end()

    def _end(self) -> None:
        # The callbacks would keep the request's body for as long as anything keeps this object.
        self._connection, self.on_room, self._on_close = None, _do_nothing, _do_nothing
        self.unread.clear()
        self._wake()
        if self._turn and not self._turn.done():
            self._turn.set_result(None)


def _do_nothing() -> None:
    pass
