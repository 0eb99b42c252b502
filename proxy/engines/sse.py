"""Splits a byte stream into server-sent events, wherever the network happened to cut it."""

from codecs import BOM_UTF8
from collections.abc import Iterable

from proxy.engines.failures import too_large

MAX_EVENT_BYTES = 16 * 1024 * 1024


class EventReader:
    def __init__(self) -> None:
        # What no blank line has ended yet.
        self._kept = bytearray()
        self._after_cr, self._is_first = False, True

    @property
    def size(self) -> int:
        """The bytes that it keeps."""
        return len(self._kept)

    def feed(self, chunk: bytes) -> Iterable[bytes]:
        """The events that this chunk completes, with plain line feeds and no closing blank line."""
        if self._after_cr or b"\r" in chunk:
            chunk = self._plain_line_ends(chunk)
        if self._kept:
            # Joining only when an event can have ended keeps a long one from costing its square.
            if b"\n\n" not in self._kept[-1:] + chunk:
                self._keep(chunk)
                return []
            chunk = b"".join([self._kept, chunk])
            self._kept = bytearray()
        events = chunk.split(b"\n\n")
        if unfinished := events.pop():
            self._keep(unfinished)
        if self._is_first and events:
            self._is_first, events[0] = False, events[0].removeprefix(BOM_UTF8)
        # After a spare blank line, the next event would begin with a line feed.
        return [event.lstrip(b"\n") for event in events]

    def rest(self) -> bytes:
        """What no blank line has ended."""
        return bytes(self._kept).removeprefix(BOM_UTF8).strip()

    def _plain_line_ends(self, chunk: bytes) -> bytes:
        rest = chunk.removeprefix(b"\n") if self._after_cr else chunk
        if chunk:
            self._after_cr = chunk.endswith(b"\r")
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _keep(self, piece: bytes) -> None:
        self._kept += piece
        if len(self._kept) > MAX_EVENT_BYTES:
            raise too_large("An event of the answer", MAX_EVENT_BYTES)


def data_of(event: bytes) -> bytes | None:
    """An event's data; None for a comment or an event without any."""
    lines = [line[5:].removeprefix(b" ") for line in event.split(b"\n") if line[:5] in (b"data:", b"data")]
    return b"\n".join(lines).strip() or None
