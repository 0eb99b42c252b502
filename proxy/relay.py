"""One attempt: call the engine, and pass its answer on as it comes."""

import asyncio
import contextlib

from llmflow.core.config.schema import Limits
from proxy.call import Call
from proxy.downstream import Downstream
from proxy.errors import ApiError
from proxy.interrupts import Interruptible, Silence
from proxy.metering import Meter
from proxy.scheduling import Grant
from proxy.upstream import failures
from proxy.upstream.client import TRANSPORT_ERRORS, NotConnected
from proxy.upstream.connection import Response
from proxy.upstream.sse import EventReader

# How long to wait, after the closing event, for the end of the body that frees the connection for reuse.
TRAILER_SECONDS = 0.02


async def relay(
    call: Call, grant: Grant, meter: Meter, attempt: Interruptible, downstream: Downstream
) -> bytes:
    """Returns what the client may not have before the call is recorded: a plain answer, or a stream's end."""
    request, seconds = call.request, call.exchange.config.limits.upstream_header_timeout
    try:
        with Silence(seconds, lambda: attempt.interrupt(failures.timed_out(seconds))):
            body = request.body_with(grant.priority)
            response = await grant.target.post(request.endpoint.path, body, grant.priority, call.record.id)
        try:
            return await _read_response(call, response, meter, attempt, downstream)
        finally:
            response.close()
    except TRANSPORT_ERRORS as error:
        raise failures.unreachable(connected=not isinstance(error, NotConnected)) from None


async def _read_response(
    call: Call, response: Response, meter: Meter, attempt: Interruptible, downstream: Downstream
) -> bytes:
    with _Body(response, call.exchange.config.limits, attempt) as body:
        if response.status_code != 200:
            raise failures.from_response(response.status_code, await body.read_all())
        if call.request.work.stream:
            return await _relay_stream(body, meter, downstream)
        return meter.read_answer(await body.read_all())


async def _relay_stream(body: "_Body", meter: Meter, downstream: Downstream) -> bytes:
    reader = EventReader()
    downstream.keep_alive()
    while chunk := await body.read():
        ready: list[bytes] = []
        try:
            closing = _read_events(reader.feed(chunk), meter, ready)
        except ApiError:
            # What the engine produced before it failed has been counted, so the client gets it.
            await downstream.send(ready)
            raise
        await downstream.send(ready)
        if closing:
            await body.skip_trailer()
            return closing + b"\n\n"
    return meter.end_of_stream() + b"\n\n"


def _read_events(events: list[bytes], meter: Meter, ready: list[bytes]) -> bytes | None:
    """Adds what can go out now to `ready`, and returns the closing event if it is among them."""
    for event in events:
        outgoing = meter.read_event(event)
        if meter.done:
            return outgoing
        if outgoing:
            ready.append(outgoing)
    return None


class _Body(Silence):
    """The engine's response body, within the bounds on its size and its silences."""

    def __init__(self, source: Response, limits: Limits, attempt: Interruptible) -> None:
        super().__init__(limits.upstream_idle_timeout, self._give_up)
        self._source, self._max_bytes, self._attempt = source, limits.max_response_bytes, attempt
        self._size = 0
        self._reading = False

    def _give_up(self) -> None:
        # Between reads the wait is for a slow client, which `write_timeout` bounds.
        if self._reading:
            self._attempt.interrupt(failures.timed_out(self._seconds))

    async def read(self) -> bytes:
        self.touch()
        self._reading = True
        chunk = await self._source.read()
        self._reading = False
        self._size += len(chunk)
        if self._size > self._max_bytes:
            message = (
                f"The answer is larger than the gateway's limit of {self._max_bytes} bytes. Ask for less."
            )
            raise ApiError(502, "response_too_large", message, should_retry=False)
        return chunk

    async def read_all(self) -> bytes:
        pieces = []
        while chunk := await self.read():
            pieces.append(chunk)
        return b"".join(pieces)

    async def skip_trailer(self) -> None:
        if self._source.is_complete:
            return
        with contextlib.suppress(*TRANSPORT_ERRORS):
            async with asyncio.timeout(TRAILER_SECONDS):
                await self._source.read()
