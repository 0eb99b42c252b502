"""Passes one attempt's answer on as it comes, within the bounds on its size and its silences.

The methods that take a piece run in the callback of the engine's socket, and write straight to the sink.
So a token wakes no task: the request's task sleeps until the answer ends.
"""

import asyncio
import contextlib
import io
from collections.abc import Callable
from functools import partial

from llmflow.core.config.schema import Limits
from llmflow.core.config.schema.serving import MAX_STREAM_BYTES
from proxy.endpoints import heavy_json
from proxy.endpoints.gathering import Gatherer, gatherer_for
from proxy.endpoints.meter import Meter
from proxy.endpoints.shortcut import shortcut_for
from proxy.engines import failures
from proxy.engines.breaker import Cause
from proxy.engines.connection import Response
from proxy.engines.health import ServerHealth
from proxy.engines.sse import EventReader
from proxy.pipeline.interrupts import IdleTimer, Interruptible
from proxy.pipeline.stream import OutgoingStream

# How long to wait, after the closing event, for the end of the body that frees the connection for reuse.
TRAILER_SECONDS = 0.02


class Answer:
    """What has been read of an answer. One that is paused outlasts its attempt."""

    def __init__(self, meter: Meter, events: EventReader) -> None:
        self.meter, self.events = meter, events
        self.gatherer = gatherer_for(meter) if meter.request.work.is_gathered else None
        self.bytes_read = 0
        # When an event last passed, on the gateway's clock.
        self.passed_at = 0.0

    @property
    def size(self) -> int:
        """The bytes that it keeps."""
        return self.events.size + (self.gatherer.size if self.gatherer else 0)


class Relay:
    def __init__(
        self,
        response: Response,
        answer: Answer,
        limits: Limits,
        attempt: Interruptible,
        health: ServerHealth,
        hold: Callable[[int], None],
    ) -> None:
        """`hold` is told how many bytes of the answer are being kept, and may refuse them."""
        self._response, self._answer, self._limits, self._attempt = response, answer, limits, attempt
        self._meter, self._events, self._health, self._hold = answer.meter, answer.events, health, hold
        self._max_size, self._held = limits.max_response_bytes, 0

    async def run(self, stream: OutgoingStream, on_first_output: Callable[[], None], person: str) -> bytes:
        """Returns what has to wait for the record: a plain answer, or the closing event of a stream.

        `on_first_output` is called before this attempt's first event is written or gathered.
        """
        self._response.person = person
        self._on_first_output: Callable[[], None] | None = on_first_output
        with IdleTimer(self._limits.upstream_idle_timeout, self._on_silence) as self._idle:
            if (status := self._response.status_code) != 200:
                raise failures.from_response(status, await self._read_whole(), self._response.retry_after)
            if self._meter.request.work.stream:
                return await self._pass_stream(stream) + b"\n\n"
            if gatherer := self._answer.gatherer:
                await self._gather(stream, gatherer)
                finish, is_heavy = gatherer.answer, gatherer.size > heavy_json.MAX_LIGHT_BYTES
            else:
                whole = await self._read_whole()
                finish, is_heavy = partial(self._meter.read_answer, whole), heavy_json.is_heavy(whole)
        return await heavy_json.on_thread(finish, whose=person) if is_heavy else finish()

    async def _read_whole(self) -> bytes:
        whole = io.BytesIO()

        def keep(piece: bytes) -> bool:
            self._idle.touch()
            if (size := whole.tell() + len(piece)) > self._max_size:
                raise failures.too_large("The answer", self._max_size)
            self._hold(self._answer.size + size)
            whole.write(piece)
            return False

        await self._response.pass_body_to(keep)
        return whole.getvalue()

    async def _pass_stream(self, stream: OutgoingStream) -> bytes:
        self._max_size, self._closing = self._limits.max_stream_bytes, b""
        self._shortcut = shortcut_for(self._events, self._meter)
        stream.start_heartbeats(self._meter.stream_format.heartbeat)
        await self._read_events(stream, self._pass_events)
        return self._closing or self._meter.end_of_stream(self._events.rest())

    async def _gather(self, stream: OutgoingStream, gatherer: Gatherer) -> None:
        """The client gets nothing until the end, so the attempt can be made again like any plain one."""
        self._max_size = MAX_STREAM_BYTES
        await self._read_events(stream, partial(self._gather_events, gatherer))
        if not self._meter.done:
            gatherer.end(self._events.rest())

    async def _read_events(self, stream: OutgoingStream, receiver: Callable[[bytes], bool]) -> None:
        self._stream, stream.on_room = stream, self._on_room
        try:
            await self._response.pass_body_to(receiver)
        finally:
            stream.on_room = None
        if not self._response.is_complete:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(TRAILER_SECONDS):
                    await self._response.pass_body_to(lambda piece: True)

    def _gather_events(self, gatherer: Gatherer, piece: bytes) -> bool:
        self._count(piece)
        meter, events_before = self._meter, self._meter.events
        for event in self._events.feed(piece):
            if not meter.done:
                gatherer.add(event)
        if gatherer.size > (most := self._limits.max_response_bytes):
            raise failures.too_large("The answer", most)
        self._hold(self._answer.size)
        if meter.events > events_before:
            self._note_output()
        if meter.events > events_before or self._health.breaker.cause is not Cause.STALLED:
            self._idle.touch()
        if not self._stream.note_output(len(piece)):
            self._response.set_paused(True)
        return meter.done

    def _pass_events(self, piece: bytes) -> bool:
        """Writes the events that this piece completes. Keeps the closing event, and says if it has come."""
        self._count(piece)
        if self._shortcut:
            usual, piece = self._shortcut.take(piece)
            if usual:
                self._write(usual)
            if not piece:
                self._idle.touch()
                return False
        return self._pass_other_events(piece)

    def _pass_other_events(self, piece: bytes) -> bool:
        meter, ready = self._meter, []
        try:
            for event in self._events.feed(piece):
                outgoing = meter.read_event(event)
                if meter.done and outgoing:
                    self._closing = outgoing
                    return True
                if outgoing:
                    ready.append(outgoing)
            if (size := self._events.size) != self._held:
                self._held = size
                self._hold(size)
            if self._shortcut and ready:
                self._shortcut.learn(ready[-1])
            return False
        finally:
            # Also after an error event: what came before it has been counted, so the client gets it.
            if ready:
                self._write(b"\n\n".join(ready) + b"\n\n")
            # An engine that has stalled may go on sending its comments for ever.
            if ready or self._health.breaker.cause is not Cause.STALLED:
                self._idle.touch()

    def _note_output(self) -> None:
        now = self._answer.passed_at = self._health.clock()
        if self._on_first_output:
            self._on_first_output()
            self._on_first_output = None
        else:
            # Not for the first event, which some engines send before they have done any work.
            self._health.output_at = now

    def _write(self, events: bytes) -> None:
        self._note_output()
        self._stream.write(events)
        if self._stream.is_full:
            self._response.set_paused(True)

    def _on_room(self) -> None:
        # A sink also reports room after a heartbeat, which says nothing about the engine.
        if self._response.is_paused:
            self._idle.touch()
            self._response.set_paused(False)

    def _count(self, piece: bytes) -> None:
        self._answer.bytes_read += len(piece)
        if self._answer.bytes_read > self._max_size:
            raise failures.too_large("The answer", self._max_size)

    def _on_silence(self) -> None:
        # While the engine is paused the wait is for a slow client, which `write_timeout` bounds.
        if not self._response.is_paused:
            self._attempt.interrupt(failures.timed_out(self._limits.upstream_idle_timeout))
