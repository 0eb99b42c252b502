"""One attempt: call the engine, and pass its answer on as it comes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import httpx

from llmflow.config.schema import Limits
from proxy.call import Call
from proxy.errors import ApiError
from proxy.exchange import Exchange
from proxy.interrupts import Interruptible, Silence
from proxy.metering import Meter
from proxy.scheduling import Grant
from proxy.upstream import failures
from proxy.upstream.client import TRANSPORT_ERRORS, chunks_of
from proxy.upstream.sse import EventReader

# How long to wait, after the closing event, for the end of the body that frees the connection for reuse.
TRAILER_SECONDS = 0.02


async def relay(call: Call, grant: Grant, meter: Meter, attempt: Interruptible) -> bytes:
    """Returns what the client may not have before the call is recorded: a plain answer, or a stream's end."""
    request, seconds = call.request, call.exchange.config.limits.upstream_header_timeout
    try:
        with Silence(seconds, lambda: attempt.interrupt(failures.timed_out(seconds))):
            body = request.body_with(grant.priority)
            response = await grant.target.post(request.endpoint.path, body, grant.priority, call.record.id)
        try:
            return await _read_response(call, response, meter, attempt)
        finally:
            await response.aclose()
    except TRANSPORT_ERRORS:
        raise failures.unreachable() from None


async def _read_response(call: Call, response: httpx.Response, meter: Meter, attempt: Interruptible) -> bytes:
    async with contextlib.aclosing(chunks_of(response)) as source:
        with _Body(source, call.exchange.config.limits, attempt) as body:
            if response.status_code != 200:
                raise failures.from_response(response.status_code, await body.read_all())
            if call.request.work.stream:
                return await _relay_stream(call, body, meter)
            return meter.read_answer(await body.read_all())


async def _relay_stream(call: Call, body: "_Body", meter: Meter) -> bytes:
    exchange, reader = call.exchange, EventReader()
    with _Heartbeat(exchange) as heartbeat:
        while chunk := await body.read():
            ready: list[bytes] = []
            try:
                closing = _read_events(reader.feed(chunk), meter, ready)
            except ApiError:
                # What the engine produced before it failed has been counted, so the client gets it.
                await _send(call, ready, heartbeat)
                raise
            await _send(call, ready, heartbeat)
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


async def _send(call: Call, events: list[bytes], heartbeat: Silence) -> None:
    if events:
        if not call.exchange.answered:
            call.note_first_token()
        heartbeat.touch()
        await call.exchange.stream(b"\n\n".join(events) + b"\n\n")


class _Body(Silence):
    """The engine's response body, within the bounds on its size and its silences."""

    def __init__(self, source: AsyncIterator[bytes], limits: Limits, attempt: Interruptible) -> None:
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
        chunk = await anext(self._source, b"")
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
        with contextlib.suppress(*TRANSPORT_ERRORS):
            async with asyncio.timeout(TRAILER_SECONDS):
                await anext(self._source, b"")


class _Heartbeat(Silence):
    """Keeps the proxies between the client and the gateway from closing a silent stream."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange.config.limits.heartbeat, self._beat)
        self._exchange = exchange
        self._sending: asyncio.Task[None] | None = None

    def _beat(self) -> None:
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._exchange.heartbeat())

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        if self._sending:
            self._sending.cancel()
