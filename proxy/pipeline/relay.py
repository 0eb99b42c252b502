"""Passes one attempt's answer on as it comes, within the bounds on its size and its silences.

The methods that take a piece run in the callback of the engine's socket, and write straight to the sink.
So a token wakes no task: the request's task sleeps until the answer ends.
"""

import asyncio
import contextlib
from collections.abc import Callable

from llmflow.core.config.schema import Limits
from proxy.endpoints.meter import Meter
from proxy.engines import failures
from proxy.engines.connection import Response
from proxy.engines.sse import EventReader
from proxy.errors import ApiError
from proxy.pipeline.interrupts import IdleTimer, Interruptible
from proxy.pipeline.stream import OutgoingStream

# How long to wait, after the closing event, for the end of the body that frees the connection for reuse.
TRAILER_SECONDS = 0.02


class Relay:
    def __init__(self, response: Response, meter: Meter, limits: Limits, attempt: Interruptible) -> None:
        self._response, self._meter, self._limits, self._attempt = response, meter, limits, attempt
        self._size = 0

    async def run(self, stream: OutgoingStream, on_first_output: Callable[[], None]) -> bytes:
        """Returns what has to wait for the record: a plain answer, or the closing event of a stream."""
        with IdleTimer(self._limits.upstream_idle_timeout, self._on_silence) as self._idle:
            if (status := self._response.status_code) != 200:
                raise failures.from_response(status, await self._read_whole())
            if not self._meter.request.work.stream:
                return self._meter.read_answer(await self._read_whole())
            return await self._pass_stream(stream, on_first_output) + b"\n\n"

    async def _read_whole(self) -> bytes:
        pieces: list[bytes] = []

        def keep(piece: bytes) -> bool:
            self._count(piece)
            pieces.append(piece)
            return False

        await self._response.pass_body_to(keep)
        return b"".join(pieces)

    async def _pass_stream(self, stream: OutgoingStream, on_first_output: Callable[[], None]) -> bytes:
        self._stream, self._events, self._closing = stream, EventReader(), b""
        self._on_first_output: Callable[[], None] | None = on_first_output
        stream.start_heartbeats()
        stream.on_room = self._on_room
        try:
            await self._response.pass_body_to(self._pass_events)
        finally:
            stream.on_room = None
        if not self._closing:
            return self._meter.end_of_stream()
        if not self._response.is_complete:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(TRAILER_SECONDS):
                    await self._response.pass_body_to(lambda piece: True)
        return self._closing

    def _pass_events(self, piece: bytes) -> bool:
        """Writes the events that this piece completes. Keeps the closing event, and says if it has come."""
        self._count(piece)
        meter, ready = self._meter, []
        try:
            for event in self._events.feed(piece):
                outgoing = meter.read_event(event)
                if meter.done and outgoing:
                    self._closing = outgoing
                    return True
                if outgoing:
                    ready.append(outgoing)
            return False
        finally:
            # Also after an error event: what came before it has been counted, so the client gets it.
            if ready:
                self._write(b"\n\n".join(ready) + b"\n\n")

    def _write(self, events: bytes) -> None:
        if self._on_first_output:
            self._on_first_output()
            self._on_first_output = None
        self._stream.write(events)
        if self._stream.is_full:
            self._response.set_paused(True)

    def _on_room(self) -> None:
        # A sink also reports room after a heartbeat, which says nothing about the engine.
        if self._response.is_paused:
            self._idle.touch()
            self._response.set_paused(False)

    def _count(self, piece: bytes) -> None:
        self._idle.touch()
        self._size += len(piece)
        if self._size > (limit := self._limits.max_response_bytes):
            message = f"The answer is larger than the gateway's limit of {limit} bytes. Ask for less."
            raise ApiError(502, "response_too_large", message, should_retry=False)

    def _on_silence(self) -> None:
        # While the engine is paused the wait is for a slow client, which `write_timeout` bounds.
        if not self._response.is_paused:
            self._attempt.interrupt(failures.timed_out(self._limits.upstream_idle_timeout))
