"""The sink that answers an HTTP client."""

from collections.abc import AsyncIterator

from proxy.endpoints.error_formats import ErrorFormat
from proxy.errors import ApiError
from proxy.http import refusal_pace
from proxy.http.request import AsgiRequest
from proxy.http.writers import Writer
from proxy.limits import memory

# A large answer goes out in pieces, so that a slow reader can be told from one that has stopped.
PIECE_BYTES = 256 * 1024
STREAM_HEADERS = {
    b"content-type": b"text/event-stream; charset=utf-8",
    b"cache-control": b"no-cache",
    b"x-accel-buffering": b"no",
}


class HttpSink:
    def __init__(self, writer: Writer, error_format: ErrorFormat, request: AsgiRequest) -> None:
        self._writer, self._error_format, self._request = writer, error_format, request
        self.watch = writer.watch
        self.headers = dict.fromkeys((b"x-request-id", error_format.request_id_header), request.id.encode())
        self._is_streaming = self._is_ending = False

    def write(self, events: bytes, *, more: bool = True) -> bool:
        if not self._is_streaming:
            self._is_streaming = True
            self._start(200, STREAM_HEADERS)
        return self._writer.write_body(events, more)

    async def finish(self, last: bytes, *, streamed: bool) -> None:
        if streamed:
            self._is_ending = True
            self.write(last, more=False)
            await self._writer.drain()
        else:
            await self.respond(200, last)

    async def fail(self, error: ApiError) -> None:
        """Says nothing in the middle of a plain answer, whose length will show that it broke off."""
        if self._is_ending:
            return
        if self._is_streaming:
            await self.finish(self._error_format.error_event(error), streamed=True)
        else:
            if error.status < 500:
                await refusal_pace.pace.wait(memory.person_of(self._request.holder), self._request.arrival)
            self.headers |= error.headers()
            # The pipeline may have set it for the answer.
            self.headers.pop(b"content-type", None)
            await self.respond(error.status, self._error_format.error_body(error))

    async def respond(self, status: int, body: bytes) -> None:
        self._is_ending = True
        content = {b"content-type": b"application/json", b"content-length": b"%d" % len(body)}
        self._start(status, {} if status == 204 else content)
        for start in range(0, len(body) or 1, PIECE_BYTES):
            end = start + PIECE_BYTES
            self._writer.write_body(body[start:end], more=end < len(body))
            await self._writer.drain()

    async def respond_in_parts(
        self, content_headers: dict[bytes, bytes], length: int, parts: AsyncIterator[bytes]
    ) -> None:
        """Asks for a part only when the client has room. The first may still fail with a proper error."""
        part: bytes | None = await anext(parts, b"")
        self._is_ending = True
        self._start(200, content_headers | {b"content-length": b"%d" % length})
        while part is not None:
            for start in range(0, len(part), PIECE_BYTES):
                self._writer.write_body(part[start : start + PIECE_BYTES], more=True)
                await self._writer.drain()
            part = await anext(parts, None)
        self._writer.write_body(b"", more=False)
        await self._writer.drain()

    def require_method(self, *methods: str) -> str:
        if self._request.method not in methods:
            self.headers[b"allow"] = ", ".join(methods).encode()
            raise ApiError(405, "method_not_allowed", f"Use {' or '.join(methods)} on this endpoint.")
        return self._request.method

    def _start(self, status: int, content_headers: dict[bytes, bytes]) -> None:
        self._writer.write_head(status, (content_headers | self.headers).items())
