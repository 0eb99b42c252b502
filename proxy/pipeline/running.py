"""What one request takes from the limits and the spool, and the record that it leaves."""

import asyncio
import time
from dataclasses import replace
from types import TracebackType
from typing import Self

from accounts.callers import Caller
from budgets.ledger import Record
from budgets.ledger.scopes import scopes_of
from budgets.models import Outcome
from budgets.money import Tokens, cost_of, rests_on_default_price, usage_of
from proxy.endpoints.meter import Meter
from proxy.endpoints.prepared import PreparedRequest
from proxy.errors import ApiError, ClientGone, internal_error, shutting_down, unavailable
from proxy.limits.caps import Cap
from proxy.limits.counters import Admission, Hold
from proxy.limits.estimates import Bill, Estimator, hold_for
from proxy.limits.tokenizer import Tokenizer
from proxy.pipeline.parts import Parts
from proxy.pipeline.request import Request, Sink
from proxy.pipeline.tags import tags_of
from proxy.pipeline.unrecorded import NOTE_SECONDS
from proxy.scheduling.tickets import Assignment

# nginx's status for a request whose client left.
CLIENT_LEFT = 499
MAX_MESSAGE_LENGTH = 300
# A client can cause these errors at will after keeping an engine busy, so they count as usage.
OVERRUNS = ("request_timeout", "response_too_large")
# The most of a key's `tpm` that one request takes in advance. If its replica dies or loses Redis, that is
# never given back, and a vast `max_tokens` would leave the key in debt for months.
MAX_ADVANCE_MINUTES = 10
# A request that has taken this long waits for the disk before its last byte. To a quicker one, the wait
# would add much, and a power cut can lose little of what it cost.
SYNC_AFTER_SECONDS = 0.1
NO_BILL = Bill(Tokens())


class RunningRequest:
    """However the block ends, leaving it writes one record and gives everything back once."""

    # Set by `admit`.
    prepared: PreparedRequest
    meter: Meter
    _estimator: Estimator

    def __init__(self, parts: Parts, caller: Caller, request: Request, sink: Sink) -> None:
        self.parts, self.request, self._caller, self._headers = parts, request, caller, sink.headers
        self.record = new_record(caller, request.id, request.endpoint.name)
        # Whether any of the answer has gone to the sink. A heartbeat is no part of the answer.
        self.answer_has_begun = False
        self._scopes: list[str] = []
        # Set once the counters have been asked for anything.
        self._admission: Admission | None = None
        # The latest attempt's, unless nobody is to pay for that.
        self._billable: Assignment | None = None
        self._has_spool_room = False
        self._dispatched_at = self._queue_seconds = self._upstream_seconds = self._overhead_seconds = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def admit(self, prepared: PreparedRequest) -> None:
        """Takes room in the spool, checks the budgets and takes the key's limits, or raises the refusal."""
        self.prepared, self.meter = prepared, self.request.endpoint.meter(prepared)
        parts, record, work = self.parts, self.record, prepared.work
        self._estimator = Estimator(self.meter, parts.token_rates)
        record.model, record.pool = prepared.model.name, prepared.model.pool
        record.streamed, record.sequences = work.stream, work.sequences
        record.tags = tags_of(self._caller, self.request.tags, parts.config.tags)
        self._scopes = scopes_of(record)
        parts.counters.require_ready()
        await parts.budgets.require_current(self._scopes)
        if not parts.ledger.reserve():
            raise unavailable("accounting_unavailable", "The gateway has no room to record more usage.")
        self._has_spool_room = True
        caps = self._caps(time.time())
        if caps or any(self._caller.limits):
            rates, shortfall = await parts.counters.admit(self._open_admission(), caps)
            self._headers |= rates.headers()
            if refusal := shortfall.refusal if shortfall else rates.refusal:
                raise refusal

    def _caps(self, now: float) -> list[Cap]:
        """Asked anew at each step, since a period may end or a budget change while the request runs."""
        return self.parts.budgets.caps(self._scopes, self.record.model, now)

    def _open_admission(self) -> Admission:
        if self._admission is None:
            limits = self._caller.limits
            tokens = min(self.prepared.expected_tokens, MAX_ADVANCE_MINUTES * limits.tpm) if limits.tpm else 0
            self._admission = Admission(self.record.id, self._caller.key_id, limits, tokens)
        return self._admission

    def wanted_hold(self) -> Hold | None:
        if self.record.attempts or not (caps := self._caps(time.time())):
            return None
        return Hold(self._open_admission(), caps, hold_for(self.prepared))

    def note_wait(self, seconds: float) -> None:
        self._queue_seconds += seconds
        self._headers[b"x-llmflow-queue-ms"] = b"%d" % _milliseconds(self._queue_seconds)

    async def begin_attempt(self, assignment: Assignment) -> None:
        """The first attempt places the hold, or raises the refusal. Later ones keep it."""
        self._headers[b"x-llmflow-borrowed"] = b"true" if assignment.borrowed else b"false"
        if (hold := self.wanted_hold()) and (shortfall := await self.parts.counters.hold(*hold)):
            raise shortfall.refusal
        record = self.record
        record.attempts += 1
        record.upstream = assignment.upstream.name
        record.priority, record.borrowed = assignment.priority, assignment.borrowed
        self._dispatched_at, self._billable = self.parts.clock(), assignment
        self.parts.unrecorded.running.add(self)
        self._expose_overhead()

    def begin_answer(self) -> None:
        self.answer_has_begun = True
        self.record.first_token_ms = _milliseconds(self._elapsed())

    def end_attempt(self) -> None:
        self._upstream_seconds += self.parts.clock() - self._dispatched_at

    def discard_attempt(self) -> None:
        """Nobody pays for an attempt that is to be made again."""
        self._billable = None

    def note_progress(self) -> None:
        """Spools the record that this request is to leave if the process dies now."""
        if self._elapsed() < NOTE_SECONDS:
            return
        note = replace(self.record, outcome=Outcome.PARTIAL, status=503, error_code="gateway_stopped")
        note.error_message = "The gateway stopped during this request. It is charged as far as was noted."
        self._stamp(note)
        self._price(note, self._estimator.bill(self._run_seconds()) if self._billable else NO_BILL)
        note.estimated = True
        self.parts.ledger.note(note)

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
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
            await self._settle(bill.tokens.total, self.record.cost)
        if error is None and recorded and self.record.total_ms >= SYNC_AFTER_SECONDS * 1000:
            recorded = await self.parts.ledger.make_durable(file)
        if error is None and not recorded:
            raise unavailable("accounting_unavailable", "The gateway could not record this answer.")

    def _note_outcome(self, ending: BaseException | None) -> None:
        record = self.record
        if isinstance(ending, ClientGone):
            record.outcome, record.status = Outcome.ABORTED, CLIENT_LEFT
        elif ending:
            error = _as_api_error(ending)
            record.status, record.error_code = error.status, error.code
            record.error_message = "" if error.quotes_request else error.message[:MAX_MESSAGE_LENGTH]
            if self.answer_has_begun:
                record.outcome = Outcome.PARTIAL
            else:
                record.outcome = (
                    Outcome.FAILED if record.attempts and error.status >= 500 else Outcome.REFUSED
                )

    def _bill(self, run_seconds: float) -> Bill:
        record = self.record
        if self._billable and record.outcome not in (Outcome.FAILED, Outcome.REFUSED):
            bill = self._estimator.bill(run_seconds)
            self._estimator.learn_rate(bill, run_seconds)
            self._price(record, bill)
            return bill
        if self._billable and record.error_code in OVERRUNS:
            record.usage = usage_of(self._estimator.bill(run_seconds).tokens, self.prepared.model.cost)
        return NO_BILL

    def _price(self, record: Record, bill: Bill) -> None:
        tokens, prices = bill.tokens, self.prepared.model.cost
        record.prompt_tokens, record.completion_tokens, record.cached_tokens = tokens
        record.cost, record.usage = cost_of(tokens, prices), usage_of(tokens, prices)
        record.estimated = bill.estimated or rests_on_default_price(tokens, prices)

    def _begin_recount(self, bill: Bill, run_seconds: float) -> bool:
        """Leaves the record to a task that asks the tokenizer first. Until then, a note stands for it."""
        if not (bill.prompt_is_guessed and self._billable):
            return False
        unrecorded, size = self.parts.unrecorded, len(self.prepared.body)
        if not (unrecorded.has_room_to_recount(size) and self.parts.ledger.note(self.record)):
            return False
        tokenizer = Tokenizer(self._billable.upstream, self.prepared, self.record.id)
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
            await self._settle(0, self.record.cost - settled)

    async def _settle(self, tokens: int, cost: int) -> None:
        caps = self._caps(self.record.finished_at) if cost else []
        if caps or self._admission:
            await self.parts.counters.settle(self._open_admission(), tokens, caps, cost)

    def _write_record(self) -> bool:
        record, parts = self.record, self.parts
        if record.usage:
            parts.dispatcher.charge(record.pool, record.org, record.usage)
        parts.metrics.count_request(record, self._overhead_seconds, self._upstream_seconds)
        if self._has_spool_room:
            return parts.ledger.append(record)
        parts.ledger.append_if_room(record)
        return True

    def _stamp(self, record: Record) -> None:
        record.finished_at = time.time()
        record.queue_ms, record.total_ms = _milliseconds(self._queue_seconds), _milliseconds(self._elapsed())

    def _run_seconds(self) -> float:
        return self.parts.clock() - self._dispatched_at

    def _elapsed(self) -> float:
        return self.parts.clock() - self.request.arrived_at

    def _expose_overhead(self) -> float:
        """The time so far that was spent neither in the queue nor at an engine."""
        overhead = self._elapsed() - self._queue_seconds - self._upstream_seconds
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
        endpoint=endpoint,
    )


def _as_api_error(ending: BaseException) -> ApiError:
    if isinstance(ending, ApiError):
        return ending
    return shutting_down() if isinstance(ending, asyncio.CancelledError) else internal_error()


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
