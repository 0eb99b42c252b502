"""Reads the form of an upload as it arrives, and passes its file on without keeping it."""

import asyncio
from collections.abc import Awaitable, Callable

from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from proxy.errors import ApiError, invalid
from proxy.http.request import AsgiRequest

MAX_PARTS = 16
MAX_FIELD_BYTES = 256
MAX_NAME_LENGTH = 255
# For all of a form but its file.
FORM_BYTES = 16 * 1024
# Each so many bytes have to arrive within `limits.read_timeout`.
PACE_BYTES = 1 << 20
# From the shortest to the longest life that OpenAI lets a file ask for.
EXPIRY_SECONDS = range(3600, 30 * 86400 + 1)


class UploadForm:
    def __init__(self, request: AsgiRequest) -> None:
        """Refuses what the headers already rule out, so that the client need not send it."""
        self._request, self._limit = request, request.config.batches.max_file_bytes
        kind, options = parse_options_header(request.header(b"content-type"))
        if kind != "multipart/form-data" or not options.get("boundary"):
            raise invalid(None, 'Send a multipart/form-data body, with "file" and "purpose".')
        if request.header(b"content-encoding").strip().lower() not in ("", "identity"):
            raise ApiError(415, "unsupported_encoding", "Upload the file without a Content-Encoding.")
        declared = request.header(b"content-length")
        self.least_bytes = max(0, int(declared) - FORM_BYTES) if declared.isdecimal() else 0
        if self.least_bytes > self._limit:
            raise too_large(self._limit)
        self._boundary, self._part, self._file_bytes = options["boundary"], "", 0
        self._fields: dict[str, bytes] = {}
        self.filename = ""

    async def read(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        try:
            with PushMultipartParser(self._boundary, max_segment_count=MAX_PARTS) as parser:
                received, has_more, next_step = 0, True, 0
                while has_more:
                    if received >= next_step:
                        next_step, patience = received + PACE_BYTES, self._request.config.limits.read_timeout
                    piece, has_more, patience = await self._next_piece(patience)
                    received += len(piece)
                    for event in parser.parse(piece) if piece else ():
                        if content := self._take(event):
                            await write(content)
                    if received > self._limit + FORM_BYTES:
                        raise too_large(self._limit)
        except MultipartError:
            # The parser's own words may quote the body.
            raise invalid(
                None, f"The form is malformed, is cut short, or has over {MAX_PARTS} parts."
            ) from None
        if not self.filename:
            raise invalid("file", '"file" is required. With curl, send it as: -F file=@requests.jsonl')
        self._check_purpose()

    @property
    def expires_after(self) -> int | None:
        anchor, seconds = (self._field(f"expires_after[{name}]") for name in ("anchor", "seconds"))
        if not (anchor or seconds):
            return None
        if anchor not in ("", "created_at") or not (seconds.isdecimal() and int(seconds) in EXPIRY_SECONDS):
            span = f"{EXPIRY_SECONDS[0]} to {EXPIRY_SECONDS[-1]}"
            raise invalid(
                "expires_after", f'"expires_after" takes the anchor "created_at" and {span} seconds.'
            )
        return int(seconds)

    async def _next_piece(self, patience: float) -> tuple[bytes, bool, float]:
        """Also returns the patience that is left. Time spent on storing is not the client's."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + patience
        try:
            async with asyncio.timeout_at(deadline):
                return *await self._request.next_piece(), deadline - loop.time()
        except TimeoutError:
            raise ApiError(408, "request_timeout", "The file did not arrive in time.") from None

    def _take(self, event: MultipartSegment | bytes | None) -> bytes:
        """Returns what belongs to the file."""
        if isinstance(event, MultipartSegment):
            self._begin(event)
        elif event is None:
            self._check_field()
        elif self._part == "file":
            self._file_bytes += len(event)
            if self._file_bytes > self._limit:
                raise too_large(self._limit)
            return event
        else:
            self._fields[self._part] += event
            if len(self._fields[self._part]) > MAX_FIELD_BYTES:
                raise invalid(
                    None, f'Send the file as "file". Other fields hold {MAX_FIELD_BYTES} bytes at most.'
                )
        return b""

    def _begin(self, segment: MultipartSegment) -> None:
        self._part = segment.name
        if segment.name != "file":
            self._fields[segment.name] = b""
        elif self.filename:
            raise invalid("file", "Send one file in each request.")
        elif segment.filename is None:
            raise invalid("file", '"file" came as text. With curl, send it as: -F file=@requests.jsonl')
        else:
            # A name is shown in lists and sent in a header.
            name = "".join(filter(str.isprintable, segment.filename.replace("\\", "/").rpartition("/")[2]))
            self.filename = name[-MAX_NAME_LENGTH:] or "upload"

    def _check_field(self) -> None:
        """SDKs send the fields first, so a wrong one is refused before the file."""
        if self._part == "purpose":
            self._check_purpose()
        elif self._part == "expires_after[seconds]":
            _ = self.expires_after

    def _check_purpose(self) -> None:
        if self._field("purpose").lower() != "batch":
            raise invalid("purpose", '"purpose" must be "batch". The gateway keeps files for nothing else.')

    def _field(self, name: str) -> str:
        return self._fields.get(name, b"").decode(errors="replace").strip()


def too_large(limit: int) -> ApiError:
    message = f"A file is limited to {limit:,} bytes. Split it up, and make a batch of each part."
    return ApiError(413, "request_too_large", message)
