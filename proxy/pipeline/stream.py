"""The client's side of a stream. It outlasts an attempt, so that heartbeats go on during a retry's wait."""

from collections.abc import Callable
from typing import Self

from proxy.pipeline.interrupts import IdleTimer
from proxy.pipeline.request import Sink


class OutgoingStream:
    def __init__(self, sink: Sink, heartbeat_seconds: float) -> None:
        self._sink, self._heartbeat_seconds = sink, heartbeat_seconds
        self._heartbeats: IdleTimer | None = None
        self.is_full = False
        # Set by the attempt that is writing to this stream.
        self.on_room: Callable[[], None] | None = None
        # Told the size of each write. False makes the stream full until `resume`.
        self.after_write: Callable[[int], bool] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.after_write = None
        if self._heartbeats:
            self._heartbeats.__exit__()

    def start_heartbeats(self, heartbeat: Callable[[], bytes]) -> None:
        """Keeps the proxies between the client and the gateway from closing a silent stream.

        A heartbeat commits the status to 200, so call this only once an engine has accepted the request.
        """
        self._heartbeat = heartbeat
        self._heartbeats = self._heartbeats or IdleTimer(self._heartbeat_seconds, self._send_heartbeat)

    def write(self, events: bytes) -> None:
        if self._heartbeats:
            self._heartbeats.touch()
        self.is_full = not self._sink.write(events)
        if self.after_write:
            self.note_output(len(events))

    def note_output(self, size: int) -> bool:
        """Also for events that are gathered and not written. Says whether the engine may go on."""
        if self.after_write and not self.after_write(size):
            self.is_full = True
        return not self.is_full

    def resume(self) -> None:
        self.is_full = False
        if self.on_room:
            self.on_room()

    def _send_heartbeat(self) -> None:
        if not self.is_full:
            self.write(self._heartbeat())
