"""What one request takes from the limits and the spool, and the record that it leaves."""

import asyncio
import time
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Self
from urllib.parse import quote

from accounts.callers import Caller
from accounts.credentials import without_key
from budgets.ledger import Record
from budgets.models import Outcome
from budgets.money import Tokens
from budgets.periods import day_in
from llmflow.core import config
from proxy.endpoints import heavy_json
from proxy.endpoints.as_stream import send_as_stream
from proxy.endpoints.meter import Meter
from proxy.endpoints.prepared import PreparedRequest, UnknownModel
from proxy.endpoints.rewriting.model_checks import ModelRefused
from proxy.engines.kinds import ENGINES, Engine
from proxy.errors import AccessEnded, ApiError, ClientGone, internal_error, shutting_down, unavailable
from proxy.limits.counters import Hold
from proxy.limits.estimates import Bill, Estimator, in_its_class, is_open_ended
from proxy.limits.tokenizer import Tokenizer
from proxy.pipeline.batch_line import BatchLine, LineState
from proxy.pipeline.parts import Parts
from proxy.pipeline.request import Request, Sink
from proxy.pipeline.spending import Spending
from proxy.pipeline.tags import tags_of
from proxy.pipeline.unrecorded import NOTE_SECONDS
from proxy.scheduling.tickets import Assignment, TicketHolder

# nginx's status for a request whose client left.
CLIENT_LEFT = 499
MAX_MESSAGE_LENGTH = 300
MAX_UNKNOWN_MODEL_LENGTH = 64
# A client can cause these errors at will after keeping an engine busy, so they count as usage.
OVERRUNS = ("request_timeout", "response_too_large", "memory_full")
# A request that has taken this long waits for the disk before its last byte. To a quicker one, the wait
# would add much, and a power cut can lose little of what it cost.
SYNC_AFTER_SECONDS = 0.1
NO_BILL = Bill(Tokens())


class RunningRequest:
    """However the block ends, leaving it writes one record and gives everything back once."""

    # Set by `take_up`.
    prepared: PreparedRequest
    meter: Meter
    _estimator: Estimator

    def __init__(self, parts: Parts, caller: Caller, request: Request, sink: Sink) -> None:
        self.parts, self.request, self._caller, self._headers = parts, request, caller, sink.headers
        self.record = new_record(caller, request.id, request.endpoint.name)
        # Whether any of the answer has gone to the sink. A heartbeat is no part of the answer.
        self.answer_has_begun = False
        # Whether it is being ended because a top-up was refused.
        self.is_cut_short = False
        # Whether it has a part of its answer, and no attempt that is going on with it.
        self.is_paused = False
        self.spending = Spending(parts, caller, self.record, sink.headers, request.line)
        # The size of the body, from when it has been read until the request is admitted.
        self.unadmitted_bytes: int | None = None
        self.has_heavy_body = False
        self._decoding_seconds = 0.0
        # The latest attempt's, unless nobody is to pay for that.
        self._billable: Assignment | None = None
        self._has_spool_room = False
        self._needs_hold = True
        # How often the connection broke on the models that it has been tried on.
        self.crashes = 0
        self._dispatched_at = self._queue_seconds = self._upstream_seconds = self._overhead_seconds = 0.0
        # Time spent paused, and the run time of the attempts whose work has been kept.
        self._paused_seconds = self._kept_seconds = 0.0

    async def __aenter__(self) -> Self:
        return self

    def refuse_early(self) -> None:
        """Raises any refusal for which the body need not be read."""
        self.record.tags = tags_of(self._caller, self.request.tags, self.parts.config.tags)
        self.spending.refuse_early()

    async def take_up(self, prepared: PreparedRequest) -> None:
        """Takes room in the spool, or raises a 503 if the request could not be accounted for."""
        self.prepared, self.meter = prepared, self.request.endpoint.meter(prepared)
        parts, record, work = self.parts, self.record, prepared.work
        self._estimator = Estimator(self.meter, parts.token_rates)
        record.model, record.pool = prepared.model.name, prepared.model.pool
        record.streamed, record.sequences = work.stream, work.sequences
        await self.spending.require_counts()
        if not work.stream and is_open_ended(prepared) and self.spending.is_limited:
            # So that it can be topped up, and need not hold its whole context.
            await self.make_a_stream()
        if self.request.line or self._has_spool_room:
            return
        if not parts.ledger.reserve():
            raise unavailable("accounting_unavailable", "The gateway has no room to record more usage.")
        self._has_spool_room = True

    async def take_up_fallback(self, prepared: PreparedRequest) -> None:
        """From here on it is a request for that model. What it has taken of its rate limits stands."""
        self.discard_attempt()
        self._needs_hold, self.record.upstream = True, ""
        await self.spending.release_hold()
        await self.take_up(prepared)
        self._headers[b"x-llmflow-fallback"] = quote(prepared.model.name).encode()

    async def admit(self, ticket: TicketHolder) -> None:
        """Checks the budgets and takes the key's limits, or raises the refusal."""
        # A heavy body has yet to wait for a thread, and would hold its slots meanwhile.
        ahead = None if self.has_heavy_body else partial(ticket.ask_ahead, self.wanted_hold)
        await self.spending.admit(self.prepared, ahead)
        self.unadmitted_bytes = None
        if self.has_heavy_body:
            # A bill cannot wait for a thread, and reading this body then would stall every stream.
            await heavy_json.on_thread(self._estimator.guess_text, whose=self._caller.person)

    async def make_a_stream(self) -> None:
        """Sends a plain request to the engine as a stream from now on, if that gives the same answer."""
        prepared, cluster, engines = self.prepared, self.parts.cluster, set[Engine]()
        for server in (cluster.servers[url] for url in cluster.upstreams_of(prepared.model)):
            engines.update([server.engine] if server.is_identified else ENGINES.values())
        rewrite = partial(send_as_stream, prepared, self.request.endpoint.name, engines)
        await heavy_json.work_on(prepared.body, rewrite, whose=self._caller.person)

    def wanted_hold(self) -> Hold | None:
        return self.spending.first_hold() if self._needs_hold else None

    def note_decoding(self, seconds: float) -> None:
        self._decoding_seconds = seconds

    def note_wait(self, seconds: float) -> None:
        if self.is_paused:
            self._paused_seconds += seconds
            return
        self._queue_seconds += seconds
        self._headers[b"x-llmflow-queue-ms"] = b"%d" % _milliseconds(self._queue_seconds)

    async def begin_attempt(self, assignment: Assignment) -> None:
        """The first attempt places the hold, or raises the refusal. Later ones keep it."""
        record = self.record
        if not self.is_paused:
            self._headers[b"x-llmflow-borrowed"] = b"true" if assignment.borrowed else b"false"
        if self._needs_hold:
            await self.spending.place_hold()
            self._needs_hold = False
        if not self.is_paused:
            record.priority, record.borrowed = assignment.priority, assignment.borrowed
        record.attempts += 1
        record.upstream = assignment.upstream.name
        self._dispatched_at, self._billable, self.is_paused = self.parts.clock(), assignment, False
        if line := self.request.line:
            line.note_state(LineState.RUNNING)
        else:
            self.parts.unrecorded.running.add(self)
        self._expose_overhead()

    def begin_answer(self) -> None:
        self.answer_has_begun = True
        self.record.first_token_ms = _milliseconds(self._elapsed())

    def end_attempt(self) -> None:
        self._upstream_seconds += self.parts.clock() - self._dispatched_at

    def pause(self) -> None:
        """What the attempts so far have kept is paid for, even if no other follows."""
        self._kept_seconds, self.is_paused = self._run_seconds(), True
        if line := self.request.line:
            line.note_state(LineState.PAUSED)

    def discard_attempt(self) -> None:
        """Nobody pays for an attempt that is to be made again."""
        self._billable, self._kept_seconds, self.is_paused = None, 0.0, False
        if line := self.request.line:
            line.note_state(LineState.WAITING)

    @property
    def billable_seconds(self) -> float:
        return self._run_seconds() if self._billable else 0.0

    def bill_so_far(self) -> Bill | None:
        """None while it has nothing to pay for, since it waits to begin or to begin again."""
        return self._estimator.bill(self._run_seconds()) if self._billable else None

    def note_progress(self) -> None:
        """Spools the record that this request is to leave if the process dies now."""
        if self._elapsed() < NOTE_SECONDS:
            return
        note = replace(self.record, outcome=Outcome.PARTIAL, status=503, error_code="gateway_stopped")
        note.error_message = "The gateway stopped during this request. It is charged as far as was noted."
        self._stamp(note)
        self._price(note, self.bill_so_far() or NO_BILL)
        note.estimated = True
        self.parts.ledger.note(note)

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if line := self.request.line:
            await self._end_line(line, error)
            return
        self.parts.unrecorded.running.discard(self)
        bill, run_seconds, file = NO_BILL, self._run_seconds(), self.parts.ledger.spool.current
        try:
            self._stamp(self.record)
            self._overhead_seconds = self._expose_overhead()
            self._note_outcome(error)
            bill = self._bill(run_seconds)
        finally:
            # No wait may come between these two, or `Counters.catch_up` could read the cost from the ledger
            # before it is settled, and count it twice.
            recorded = self._begin_recount(bill, run_seconds) or self._write_record()
            await self.spending.settle(bill.rated_tokens, self.record.cost)
        if error is None and recorded and self.record.total_ms >= SYNC_AFTER_SECONDS * 1000:
            recorded = await self.parts.ledger.make_durable(file)
        if error is None and not recorded:
            raise unavailable("accounting_unavailable", "The gateway could not record this answer.")

    async def _end_line(self, line: BatchLine, error: BaseException | None) -> None:
        bill = NO_BILL
        try:
            line.was_cut_short |= self.is_cut_short
            if error is None or not line.is_put_off_by(error):
                self._stamp(self.record)
                self._overhead_seconds = self._expose_overhead()
                self._note_outcome(error)
                bill = self._bill(self._run_seconds())
                self._count_record()
                line.keep(self.record)
        finally:
            await self.spending.settle(bill.rated_tokens, cost=0)

    def _note_outcome(self, ending: BaseException | None) -> None:
        record = self.record
        if isinstance(ending, ClientGone):
            record.outcome, record.status = Outcome.ABORTED, CLIENT_LEFT
            self._count_unadmitted()
        elif ending:
            error = _as_api_error(ending)
            record.status, record.error_code = error.status, error.code
            record.error_message = "" if error.quotes_request else error.message[:MAX_MESSAGE_LENGTH]
            if isinstance(error, UnknownModel):
                record.model = _fit_to_record(error.name)
            elif isinstance(error, ModelRefused):
                record.model, record.pool = error.model.name, error.model.pool
            self._count_unadmitted()
            if self.answer_has_begun or (self.is_cut_short and self._billable):
                record.outcome = Outcome.PARTIAL
            elif self._billable and isinstance(error, AccessEnded):
                # Billed, or suspending one's own key would make an engine work for nothing.
                record.outcome = Outcome.ABORTED
            else:
                record.outcome = Outcome.FAILED if error.status >= 500 else Outcome.REFUSED

    def _count_unadmitted(self) -> None:
        if self.unadmitted_bytes is not None:
            self.parts.refused_bodies.count(
                self._caller, self.unadmitted_bytes, self.record.status, self._decoding_seconds
            )

    def _bill(self, run_seconds: float) -> Bill:
        record = self.record
        if self._billable and record.outcome not in (Outcome.FAILED, Outcome.REFUSED):
            self._estimator.bills_silence = not record.error_code.startswith("upstream_")
            bill = self._estimator.bill(run_seconds)
            self._estimator.learn_rate(bill, run_seconds)
            self._price(record, bill)
            return bill
        if self._billable and record.error_code in OVERRUNS:
            record.usage = self._estimator.bill(run_seconds).usage(self.prepared.model.cost)
        return NO_BILL

    def _price(self, record: Record, bill: Bill) -> None:
        tokens, prices = bill.tokens, self.prepared.model.cost
        record.prompt_tokens, record.completion_tokens, record.cached_tokens = tokens
        record.cost, record.usage = in_its_class(self.prepared, bill.cost(prices)), bill.usage(prices)
        record.estimated, record.audio_ms = bill.is_estimate(prices), bill.audio_ms

    def _begin_recount(self, bill: Bill, run_seconds: float) -> bool:
        """Leaves the record to a task that asks the tokenizer first. Until then, a note stands for it."""
        if not (bill.prompt_is_guessed and self._billable):
            return False
        unrecorded, size = self.parts.unrecorded, len(self.prepared.body)
        if not (unrecorded.has_room_to_recount(size) and self.parts.ledger.note(self.record)):
            return False
        tokenizer = Tokenizer(self._billable.upstream, self.prepared, self.record.id, self._caller.person)
        unrecorded.recount(lambda: self._recount(tokenizer, run_seconds), size)
        return True

    async def _recount(self, tokenizer: Tokenizer, run_seconds: float) -> None:
        settled = self.record.cost
        try:
            if (tokens := await tokenizer.count_prompt(self.record.endpoint)) is not None:
                self._estimator.use_tokenizers_count(tokens)
                self._price(self.record, self._estimator.bill(run_seconds))
        finally:
            self._write_record()
            await self.spending.settle(0, self.record.cost - settled)

    def _count_record(self) -> None:
        record, parts = self.record, self.parts
        if record.usage:
            parts.dispatcher.charge(record.pool, record.org, record.usage)
        parts.metrics.count_request(record, self._overhead_seconds, self._upstream_seconds)

    def _write_record(self) -> bool:
        record, parts = self.record, self.parts
        self._count_record()
        if record.attempts:
            return parts.ledger.append(record)
        if self._has_spool_room:
            parts.ledger.release()
        parts.ledger.append_unserved(record)
        return True

    def _stamp(self, record: Record) -> None:
        record.finished_at, billing = time.time(), config.current().billing
        record.day = day_in(billing.time_zone, record.finished_at).isoformat()
        record.price, record.currency = billing.price, billing.currency
        record.queue_ms, record.total_ms = _milliseconds(self._queue_seconds), _milliseconds(self._elapsed())
        record.paused_ms = _milliseconds(self._paused_seconds)
        if record.attempts:
            record.answer_id = self.meter.answer_id()

    def _run_seconds(self) -> float:
        return self._kept_seconds + (0 if self.is_paused else self.parts.clock() - self._dispatched_at)

    def _elapsed(self) -> float:
        return self.parts.clock() - self.request.arrived_at

    def _expose_overhead(self) -> float:
        """The time so far that was spent neither in the queue nor at an engine."""
        overhead = self._elapsed() - self._queue_seconds - self._paused_seconds - self._upstream_seconds
        if self.parts.config.expose_overhead_header:
            self._headers[b"x-llmflow-overhead-ms"] = b"%.3f" % (overhead * 1000)
        return overhead


def new_record(caller: Caller, request_id: str, endpoint: str) -> Record:
    return Record(
        id=request_id,
        org=caller.org,
        team=caller.team,
        project=caller.project,
        key=caller.key_id,
        user_id=caller.user_id or 0,
        pseudonym="" if caller.user_id else caller.pseudonym,
        endpoint=endpoint,
    )


def _fit_to_record(model: str) -> str:
    """A client may have mixed up its settings, and sent its key as the model."""
    return "".join(filter(str.isprintable, without_key(model)))[:MAX_UNKNOWN_MODEL_LENGTH]


def _as_api_error(ending: BaseException) -> ApiError:
    if isinstance(ending, ApiError):
        return ending
    return shutting_down() if isinstance(ending, asyncio.CancelledError) else internal_error()


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
