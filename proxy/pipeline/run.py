"""The whole inference path. For a known key it needs no query, and a quick request needs no thread."""

import asyncio
import contextlib
import logging

from accounts.callers import Caller
from proxy.endpoints.rewriting.prepare import prepare
from proxy.errors import ApiError, ClientGone, internal_error, shutting_down
from proxy.pipeline.attempts import Attempts
from proxy.pipeline.interrupts import IdleTimer, Interruptible
from proxy.pipeline.metrics import RequestMetrics
from proxy.pipeline.parts import Parts
from proxy.pipeline.request import Request, Sink
from proxy.pipeline.running import RunningRequest
from proxy.pipeline.stream import OutgoingStream

logger = logging.getLogger(__name__)


class Pipeline:
    def __init__(self, parts: Parts) -> None:
        self.parts = parts

    async def run(self, caller: Caller, request: Request, sink: Sink) -> None:
        """However the request ends, it leaves one record, and the sink gets its answer or its error."""
        parts, limits = self.parts, self.parts.config.limits
        async with self.reporting_errors(request.id, sink):
            async with RunningRequest(parts, caller, request, sink) as running:
                raw = await request.read_body()
                await running.admit(
                    prepare(raw, request.endpoint, caller, parts.catalogue, limits, parts.isolation)
                )
                del raw  # The prepared request has its own copy, and a stream can run for minutes.
                with (
                    Interruptible() as block,
                    _time_limit(block, limits.max_request_duration),
                    OutgoingStream(sink, limits.heartbeat) as stream,
                    parts.dispatcher.ticket_for(caller, running.prepared) as ticket,
                ):
                    sink.watch(on_room=stream.resume, on_close=lambda: block.interrupt(ClientGone()))
                    last = await Attempts(running, ticket, stream).run()
            # The record is written by now, so a crash cannot leave a whole answer unbilled.
            await sink.finish(last, streamed=running.prepared.work.stream)

    def reporting_errors(self, request_id: str, sink: Sink) -> "_ErrorReport":
        """Gives the sink whatever error ends the block."""
        return _ErrorReport(self.parts.metrics, request_id, sink)


class _ErrorReport:
    """Every request enters this twice, and `asynccontextmanager` would cost several times as much."""

    def __init__(self, metrics: RequestMetrics, request_id: str, sink: Sink) -> None:
        self._metrics, self._request_id, self._sink = metrics, request_id, sink

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, kind: type | None, error: BaseException | None, trace: object) -> bool:
        if error is None or isinstance(error, ClientGone):
            return True
        if isinstance(error, ApiError):
            self._metrics.count_error(error)
            await self._sink.fail(error)
        elif isinstance(error, asyncio.CancelledError):
            await self._sink.fail(shutting_down())
        elif isinstance(error, Exception):
            logger.error("the inference path failed", exc_info=error, extra={"request_id": self._request_id})
            await self._sink.fail(internal_error())
        return isinstance(error, Exception)


def _time_limit(block: Interruptible, seconds: float | None) -> contextlib.AbstractContextManager[object]:
    if seconds is None:
        return contextlib.nullcontext()
    message = f"The request ran for longer than the gateway's limit of {seconds:g} s. Ask for less."
    return IdleTimer(
        seconds, lambda: block.interrupt(ApiError(504, "request_timeout", message, should_retry=False))
    )
