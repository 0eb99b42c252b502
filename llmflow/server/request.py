"""One HTTP request, between Twisted's parser and the ASGI application.

Daphne's request does much that the gateway does not use: deferreds, cookies, query parsing, an
access log, and a second validation of headers that Twisted has validated. This one leaves only
WebSocket upgrades to it.
"""

import asyncio
import re
from collections.abc import Callable
from io import BytesIO
from typing import Any
from urllib.parse import unquote

from daphne.http_protocol import WebRequest
from twisted.web.http import NO_BODY_CODES, RESPONSES

from llmflow.server.head import Fields
from proxy.http.request import BODY_HAS_ARRIVED, Message
from proxy.http.writers import DIRECT_WRITES

_UNSAFE_IN_HEADER = re.compile(rb"[\r\n\0]")


class HttpRequest(WebRequest):
    _response_started: bool
    # Set for a head that Twisted has not read.
    fields: Fields | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args, parsePOSTFormSubmission=False)
        self._head = b""
        self._has_body = True
        self.on_room = self._on_close = _do_nothing

    # From the client.

    def parseCookies(self) -> None:
        """Django reads the header itself."""

    def gotLength(self, length: int | None) -> None:
        # Twisted would put a large or chunked body in a file, and a prompt must not reach the disk.
        self.content = BytesIO()
        if not self.channel.expect_body(length or 0):
            self.requestHeaders.removeHeader(b"Expect")

    def handleContentChunk(self, data: bytes) -> None:
        if self.channel.accept_body(len(data)):
            self.content.write(data)

    def requestReceived(self, command: bytes, path: bytes, version: bytes) -> None:
        headers = self.fields or self._parsed_fields()
        if command == b"GET" and _asks_for_websocket(headers):
            self._upgrade(command, path, version)
            return
        self.method, self.uri, self.clientproto = command, path, version
        self.path, _, query = path.partition(b"?")
        self.application_queue = self.server.create_application(self, self._scope(query, headers))
        self.application_queue.put_nowait({"type": "http.request", "body": self.content.getvalue()})
        self.content.close()

    def _parsed_fields(self) -> Fields:
        # An underscore would read as a hyphen in Django, and so could forge a proxy's header.
        return [
            (name.lower(), value)
            for name, values in self.requestHeaders.getAllRawHeaders()
            for value in values
            if b"_" not in name
        ]

    def _scope(self, query: bytes, headers: Fields) -> dict[str, Any]:
        # Twisted has checked that the method and the version are ASCII.
        return {
            "type": "http",
            "http_version": self.clientproto.decode().removeprefix("HTTP/"),
            "method": self.method.decode(),
            "scheme": "http",
            "path": unquote(self.path.decode("latin-1")),
            "raw_path": self.path,
            # Daphne takes this from a header, whoever sent it.
            "root_path": "",
            "query_string": query,
            "headers": headers,
            "client": (self.client.host, self.client.port),
            "server": (self.host.host, self.host.port),
            "extensions": {BODY_HAS_ARRIVED: {}, DIRECT_WRITES: {"writer": self}},
        }

    def _upgrade(self, command: bytes, path: bytes, version: bytes) -> None:
        connection = self.channel
        # We have no subprotocols, and Daphne fails on a name that is not ASCII.
        for name in (b"Daphne-Root-Path", b"Sec-WebSocket-Protocol"):
            self.requestHeaders.removeHeader(name)
        super().requestReceived(command, path, version)
        if self.transport is None:  # Daphne has handed the socket to a WebSocket.
            connection.carry_websocket()

    # To the client. `watch`, `write_message` and `drain` make this a `proxy.http.writers.Writer`.

    def watch(self, on_room: Callable[[], None], on_close: Callable[[], None]) -> None:
        self.on_room, self._on_close = on_room, on_close
        if self._disconnected:
            asyncio.get_running_loop().call_soon(on_close)

    def write_message(self, message: Message) -> bool:
        self.handle_reply(message)
        return not (connection := getattr(self, "channel", None)) or connection.writable.is_set()

    async def drain(self) -> None:
        if (connection := getattr(self, "channel", None)) and not connection.writable.is_set():
            await connection.writable.wait()

    def send_disconnect(self) -> None:
        """Daphne calls this when the connection is lost, and when the response is complete."""
        super().send_disconnect()
        self._on_close()
        # Daphne keeps this object for a while, and the callbacks would keep the request's body with it.
        self.on_room = self._on_close = _do_nothing

    def handle_reply(self, message: Message) -> None:
        if self.finished or self._disconnected:
            return
        if message["type"] == "http.response.start" and not self._response_started:
            self._head = self._format_head(message["status"], message.get("headers", ()))
            self._response_started = self.startedWriting = True
        elif message["type"] == "http.response.body" and self._response_started:
            self._send_body(message.get("body", b""), last=not message.get("more_body"))
        else:
            raise ValueError(f"{message['type']} is out of turn")

    def _format_head(self, status: int, headers: Any) -> bytes:
        lines = [b"%b: %b" % (name, value) for name, value in headers]
        if _UNSAFE_IN_HEADER.search(b"".join(lines)):
            raise ValueError("a response header holds a line break")
        self._has_body = self.method != b"HEAD" and status not in NO_BODY_CODES
        if not self.channel.persistent:
            lines.append(b"connection: close")
        has_length = any(name.lower() == b"content-length" for name, _ in headers)
        self._in_chunks = self._has_body and not has_length and self.clientproto == b"HTTP/1.1"
        if self._in_chunks:
            lines.append(b"transfer-encoding: chunked")
        return b"\r\n".join(
            [b"HTTP/1.1 %d %b" % (status, RESPONSES.get(status, b"Unknown")), *lines, b"\r\n"]
        )

    def _send_body(self, body: bytes, last: bool) -> None:
        """The head, the data and the terminator go out in one write, and so in one packet."""
        if not self._has_body:
            body = b""
        elif self._in_chunks:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + (b"0\r\n\r\n" if last else b"")
        self.transport.write(self._head + body)
        self._head = b""
        if last:
            self.finish()

    def handle_exception(self, exception: BaseException) -> None:
        # Daphne would start a second response, and the error from that ends its cleanup loop for good.
        if self._response_started:
            self.transport.abortConnection()
        else:
            super().handle_exception(exception)


def _do_nothing() -> None:
    pass


def _asks_for_websocket(headers: Fields) -> bool:
    # Only the first counts, as it does for Daphne.
    return next((value for name, value in headers if name == b"upgrade"), b"").lower() == b"websocket"
