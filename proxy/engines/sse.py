"""Splits a byte stream into server-sent events, wherever the network happened to cut it."""

from proxy.engines.failures import too_large

MAX_EVENT_BYTES = 16 * 1024 * 1024


class EventReader:
    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.kept_bytes = 0
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The events that this chunk completes, with plain line feeds and no closing blank line."""
        if self._after_cr or b"\r" in chunk:
            chunk = self._plain_line_ends(chunk)
        if self._pieces:
            # Joining only when an event can have ended keeps a long one from costing its square.
            if b"\n\n" not in self._pieces[-1][-1:] + chunk:
                self._keep(chunk)
                return []
            chunk = b"".join([*self._pieces, chunk])
            self._pieces, self.kept_bytes = [], 0
        events = chunk.split(b"\n\n")
        self._keep(events.pop())
        # After a spare blank line, the next event would begin with a line feed.
        return [event.lstrip(b"\n") for event in events]

    def rest(self) -> bytes:
        """What no blank line has ended."""
        return b"".join(self._pieces).strip()

    def _plain_line_ends(self, chunk: bytes) -> bytes:
        rest = chunk.removeprefix(b"\n") if self._after_cr else chunk
        if chunk:
            self._after_cr = chunk.endswith(b"\r")
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _keep(self, piece: bytes) -> None:
        if piece:
            self._pieces.append(piece)
            self.kept_bytes += len(piece)
            if self.kept_bytes > MAX_EVENT_BYTES:
                raise too_large("An event of the answer", MAX_EVENT_BYTES)


def data_of(event: bytes) -> bytes | None:
    """An event's data; None for a comment or an event without any."""
    lines = [line[5:].removeprefix(b" ") for line in event.split(b"\n") if line.startswith(b"data:")]
    return b"\n".join(lines).strip() or None
