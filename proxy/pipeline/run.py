"""The whole inference path. For a known key it needs no query, and a quick request needs no thread."""

import asyncio
import contextlib
import logging
import time
from datetime import UTC, datetime
from functools import partial
from typing import Self

from accounts.callers import Caller
from budgets.models import Outcome
from llmflow.core.config.schema import Model
from proxy.endpoints import heavy_json
from proxy.endpoints.error_formats import StreamFormat
from proxy.endpoints.prepared import PreparedRequest
from proxy.endpoints.rewriting.prepare import prepare
from proxy.errors import ApiError, ClientGone, KeyRefused, internal_error, shutting_down
from proxy.limits import memory
from proxy.pipeline.announcements import add_notices, retirement_headers
from proxy.pipeline.attempts import Attempts
from proxy.pipeline.fallbacks import fall_back
from proxy.pipeline.interrupts import IdleTimer, Interruptible, without_frames
from proxy.pipeline.metrics import RequestMetrics
from proxy.pipeline.parts import Parts
from proxy.pipeline.request import Request, Sink
from proxy.pipeline.running import RunningRequest, new_record
from proxy.pipeline.stream import OutgoingStream
from proxy.pipeline.top_ups import keep_covered
from proxy.pipeline.uploads import prepare_upload

logger = logging.getLogger(__name__)

# A longer answer may have to wait for its client, and counts against `max_inflight` meanwhile.
SENT_AT_ONCE_BYTES = 256 * 1024
# How often a line's time is compared with `max_request_duration`.
LINE_CHECK_SECONDS = 1


class Pipeline:
    def __init__(self, parts: Parts) -> None:
        self.parts = parts

    async def run(self, caller: Caller, request: Request, sink: Sink) -> None:
        """The sink gets the answer or the error. All but a line that is put off leave one record."""
        async with self.reporting_errors(request.id, sink) as report:
            # A line that waits is refused again and again.
            report.counts_refusals = request.line is None
            try:
                with request.allotment as allotment:
                    allotment.move_to(memory.holder_of(caller, is_line=request.line is not None))
                    last, streamed = await self._answer(caller, request, sink, report)
                    report.stream_format = None
                    # The record is written by now, so a crash cannot leave a whole answer unbilled.
                    with Interruptible() as sending:
                        allotment.give_way = sending.interrupt_soon
                        allotment.resize(len(last))
                        if len(last) <= SENT_AT_ONCE_BYTES:
                            await sink.finish(last, streamed=streamed)
                        else:
                            with self.parts.counters.in_flight(caller.buckets):
                                await sink.finish(last, streamed=streamed)
            except (ApiError, ClientGone) as error:
                if isinstance(error, ApiError) and not request.line:
                    now = datetime.now(UTC)
                    add_notices(error, self.parts.notices.about(report.model, now), now)
                # The client may be slow to take its error, and the body is no longer in the account.
                raise without_frames(error) from None

    async def _answer(
        self, caller: Caller, request: Request, sink: Sink, report: "_ErrorReport"
    ) -> tuple[bytes, bool]:
        """Returns what is left to send, and whether it ends a stream. The body lasts as long as this call."""
        parts, limits = self.parts, self.parts.config.limits
        changes_seen = parts.open_requests.changes.count
        async with RunningRequest(parts, caller, request, sink) as running:
            with Interruptible() as block, OutgoingStream(sink, limits.heartbeat) as stream:
                request.allotment.give_way = block.interrupt_soon
                running.refuse_early()
                raw = await request.read_body()
                sink.watch(on_room=stream.resume, on_close=lambda: block.interrupt(ClientGone()))
                prepared = await self._prepare(raw, caller, running, sink)
                del raw  # The prepared request has its own copy, and a stream can run for minutes.
                report.model = prepared.model
                sink.headers |= retirement_headers(prepared.model)
                await running.take_up(prepared)
                del prepared  # A fallback replaces it.
                with _time_limit(block, running, limits.max_request_duration):
                    last = await self._serve(caller, changes_seen, running, stream, block, report)
                request.hold_answer(len(last), memory.Stage.ANSWERED)
                # Nothing may interrupt the writing of the record.
                request.allotment.give_way = None
        return last, running.prepared.work.stream

    async def _serve(
        self,
        caller: Caller,
        changes_seen: int,
        running: RunningRequest,
        stream: OutgoingStream,
        block: Interruptible,
        report: "_ErrorReport",
    ) -> bytes:
        """On the request's model or, while that has no server, on one of its fallbacks."""
        parts, request = self.parts, running.request
        while True:
            try:
                with (
                    # Anew for each model, since the caller may have lost the right to it while waiting.
                    parts.open_requests.watch(caller, request, running, changes_seen, block.interrupt),
                    parts.dispatcher.ticket_for(caller, running.prepared, request.endpoint.name) as ticket,
                ):
                    await running.admit(ticket)
                    if running.prepared.work.stream:
                        report.stream_format = running.meter.stream_format
                    keep_covered(running, stream, block.interrupt_soon)
                    return await Attempts(running, ticket, stream).run()
            except ApiError as error:
                if not await fall_back(running, caller, error):
                    raise
                without_frames(error)
                stream.after_write = None

    async def _prepare(
        self, raw: bytes, caller: Caller, running: RunningRequest, sink: Sink
    ) -> PreparedRequest:
        parts, request = self.parts, running.request
        if request.endpoint.takes_audio:
            return await prepare_upload(raw, caller, running, sink)
        request.hold_body(len(raw))
        # A file's bad lines must not shut out its owner's other requests.
        running.unadmitted_bytes = None if request.line else len(raw)
        rewrite = partial(
            prepare,
            raw,
            request.endpoint,
            caller,
            parts.catalogue,
            parts.config.limits,
            parts.isolation,
            request.url_model,
            conversation_hint=request.conversation_hint,
        )
        is_heavy = running.has_heavy_body = heavy_json.is_heavy(raw)
        prepared = await heavy_json.on_thread(rewrite, whose=caller.person) if is_heavy else rewrite()
        if request.line:
            prepared.batch = prepared.is_line = True
            # It can wait for its own model, so it never falls back.
            prepared.client_body = b""
        request.hold_body(prepared.size)
        return prepared

    def record_refusal(self, refusal: KeyRefused, request_id: str, endpoint: str) -> None:
        record = new_record(refusal.caller, request_id, endpoint)
        record.outcome, record.status, record.finished_at = Outcome.REFUSED, refusal.status, time.time()
        record.error_code, record.error_message = refusal.recorded_code, refusal.reason
        self.parts.metrics.count_request(record, 0, 0)
        self.parts.ledger.append_unserved(record)

    def reporting_errors(self, request_id: str, sink: Sink) -> "_ErrorReport":
        """Gives the sink whatever error ends the block."""
        return _ErrorReport(self.parts.metrics, request_id, sink)


class _ErrorReport:
    """Every request enters this twice, and `asynccontextmanager` would cost several times as much."""

    def __init__(self, metrics: RequestMetrics, request_id: str, sink: Sink) -> None:
        self._metrics, self._request_id, self._sink = metrics, request_id, sink
        # Set until the answer's end is being sent.
        self.stream_format: StreamFormat | None = None
        self.counts_refusals = True
        # The one that was asked for, once that is known.
        self.model: Model | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type | None, error: BaseException | None, trace: object) -> bool:
        if error is None or isinstance(error, ClientGone):
            return True
        if isinstance(error, ApiError):
            if self.counts_refusals:
                self._metrics.count_error(error)
            await self._fail(error)
        elif isinstance(error, asyncio.CancelledError):
            await self._fail(shutting_down())
        elif isinstance(error, Exception):
            logger.error("the inference path failed", exc_info=error, extra={"request_id": self._request_id})
            self._metrics.count_error(failure := internal_error())
            await self._fail(failure)
        return isinstance(error, Exception)

    async def _fail(self, error: ApiError) -> None:
        if self.stream_format and (events := self.stream_format.failure(error)):
            await self._sink.finish(events, streamed=True)
        else:
            await self._sink.fail(error)


def _time_limit(
    block: Interruptible, running: RunningRequest, seconds: float | None
) -> contextlib.AbstractContextManager[object]:
    if seconds is None:
        return contextlib.nullcontext()
    message = f"The request ran for longer than the gateway's limit of {seconds:g} s. Ask for less."

    def end() -> None:
        # A line may wait for hours, so only its time at an engine counts.
        if not running.request.line or running.billable_seconds >= seconds:
            block.interrupt(ApiError(504, "request_timeout", message, should_retry=False))

    return IdleTimer(min(seconds, LINE_CHECK_SECONDS) if running.request.line else seconds, end)
