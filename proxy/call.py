"""One inference request's claim on the gateway: all that it takes, and the record that it leaves."""

import asyncio
import time
from types import TracebackType
from typing import Self

from accounts.callers import Caller
from budgets.ledger import Record
from budgets.ledger.scopes import scopes_of
from budgets.models import Outcome
from budgets.money import Tokens, cost_of, usage_of
from proxy.endpoints import Endpoint
from proxy.errors import ApiError, ClientGone, cut_off, internal_error, shutting_down, unavailable
from proxy.estimates import hold_for
from proxy.exchange import Exchange
from proxy.gateway import Gateway
from proxy.live import Cap, Claim, Hold
from proxy.metering import Meter
from proxy.request import Request
from proxy.scheduling import Grant
from proxy.tags import tags_of

# nginx's status for a request whose client left.
CLIENT_LEFT = 499
MAX_MESSAGE_LENGTH = 300
# The gateway's limits on an answer. A client can reach them at will, after keeping an engine busy.
OVERRUNS = ("request_timeout", "response_too_large")
# The most of a key's `tpm` that one request takes in advance. If its replica dies or loses Redis, that is
# never given back, and a vast `max_tokens` would leave the key in debt for months.
MAX_ADVANCE_MINUTES = 10


class Call:
    """However the block ends, leaving it writes one record and gives everything back once."""

    request: Request

    def __init__(self, gateway: Gateway, exchange: Exchange, caller: Caller, endpoint: Endpoint) -> None:
        self.gateway, self.exchange, self.caller = gateway, exchange, caller
        self.record = new_record(exchange, caller, endpoint.name)
        # The meter of the attempt that is running or has ended the call; None while it waits.
        self.meter: Meter | None = None
        self._scopes: list[str] = []
        # Set once the live state has been asked for anything.
        self._claim: Claim | None = None
        self._billed = Tokens()
        self._has_room = False
        self._dispatched_at = self._queue_seconds = self._upstream_seconds = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def admit(self, request: Request) -> None:
        """Takes room in the spool, checks the budgets and takes the key's limits, or raises the refusal."""
        self.request = request
        record, work = self.record, request.work
        record.model, record.pool = request.model.name, request.model.pool
        record.streamed, record.sequences = work.stream, work.sequences
        record.tags = ",".join(tags_of(self.exchange, self.caller))
        self._scopes = scopes_of(record)
        accounting, link = self.gateway.accounting, self.gateway.link
        if link and not link.is_open:
            raise cut_off()
        await accounting.budgets.require_current(self._scopes)
        if not accounting.ledger.reserve():
            raise unavailable("accounting_unavailable", "The gateway has no room to record more usage.")
        self._has_room = True
        caps = self._caps(time.time())
        if caps or any(self.caller.limits):
            allowance, shortfall = await accounting.live.admit(self._open_claim(), caps)
            self.exchange.response_headers |= allowance.headers()
            if refusal := shortfall.refusal if shortfall else allowance.refusal:
                raise refusal

    def _caps(self, now: float) -> list[Cap]:
        """Asked anew at each step, since a period may end or a budget change while the request runs."""
        return self.gateway.accounting.budgets.caps(self._scopes, self.record.model, now)

    def _open_claim(self) -> Claim:
        if self._claim is None:
            limits = self.caller.limits
            tokens = min(self.request.expected_tokens, MAX_ADVANCE_MINUTES * limits.tpm) if limits.tpm else 0
            self._claim = Claim(self.record.id, self.caller.key_id, limits, tokens)
        return self._claim

    def wanted_hold(self) -> Hold | None:
        if self.record.attempts or not (caps := self._caps(time.time())):
            return None
        return Hold(self._open_claim(), caps, hold_for(self.request))

    def note_wait(self, seconds: float) -> None:
        self._queue_seconds += seconds

    async def begin_attempt(self, grant: Grant) -> Meter:
        """The first attempt places the hold, or raises the refusal. Later ones keep it."""
        record = self.record
        if (hold := self.wanted_hold()) and (shortfall := await self.gateway.accounting.live.hold(*hold)):
            raise shortfall.refusal
        record.attempts += 1
        record.upstream, record.priority, record.borrowed = grant.target.name, grant.priority, grant.borrowed
        self._dispatched_at = self.gateway.clock()
        self._expose_overhead()
        self.meter = self.request.endpoint.meter(self.request)
        return self.meter

    def note_first_token(self) -> None:
        self.record.first_token_ms = _milliseconds(self.gateway.clock() - self.exchange.arrived_at)

    def end_attempt(self) -> None:
        self._upstream_seconds += self.gateway.clock() - self._dispatched_at

    def discard_attempt(self) -> None:
        """Nobody pays for an attempt that is to be made again."""
        self.meter = None

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.record.finished_at = time.time()
        try:
            self._note_outcome(error)
            if self.meter and self.record.outcome not in (Outcome.FAILED, Outcome.REFUSED):
                self._bill(self.meter)
            elif self.meter and self.record.error_code in OVERRUNS:
                self._count_usage(self._measure(self.meter)[1])
        finally:
            recorded = await self._settle_and_record()
        if not recorded and error is None:
            raise unavailable("accounting_unavailable", "The gateway could not record this answer.")

    def _note_outcome(self, ending: BaseException | None) -> None:
        record = self.record
        if isinstance(ending, ClientGone):
            record.outcome, record.status = Outcome.ABORTED, CLIENT_LEFT
        elif ending:
            error = _as_api_error(ending)
            record.status, record.error_code = error.status, error.code
            record.error_message = "" if error.quotes_request else error.message[:MAX_MESSAGE_LENGTH]
            if self.exchange.answered:
                record.outcome = Outcome.PARTIAL
            else:
                record.outcome = (
                    Outcome.FAILED if record.attempts and error.status >= 500 else Outcome.REFUSED
                )

    def _bill(self, meter: Meter) -> None:
        record = self.record
        counted, self._billed = self._measure(meter)
        if counted:
            record.prompt_tokens, record.completion_tokens, record.cached_tokens = counted
        record.estimated = counted != self._billed
        record.cost = cost_of(self._billed, self.request.model.cost)
        self._count_usage(self._billed)

    def _measure(self, meter: Meter) -> tuple[Tokens | None, Tokens]:
        run_seconds = self.gateway.clock() - self._dispatched_at
        return self.gateway.accounting.estimator.bill(self.request, meter, run_seconds)

    def _count_usage(self, tokens: Tokens) -> None:
        record = self.record
        record.usage = usage_of(tokens, self.request.model.cost)
        self.gateway.dispatcher.charge(record.pool, record.org, record.usage)

    async def _settle_and_record(self) -> bool:
        """In this order: a cost that `Live.catch_up` had brought from the ledger first would count twice."""
        record = self.record
        try:
            caps = self._caps(record.finished_at) if record.cost else []
            if caps or self._claim:
                await self.gateway.accounting.live.settle(
                    self._open_claim(), self._billed.total, caps, record.cost
                )
        finally:
            recorded = self._write_record()
        return recorded

    def _write_record(self) -> bool:
        record, ledger = self.record, self.gateway.accounting.ledger
        record.queue_ms = _milliseconds(self._queue_seconds)
        record.total_ms = _milliseconds(self.gateway.clock() - self.exchange.arrived_at)
        self.gateway.metrics.count_request(record, self._expose_overhead(), self._upstream_seconds)
        if self._has_room:
            return ledger.append(record)
        ledger.append_if_room(record)
        return True

    def _expose_overhead(self) -> float:
        """The time so far that was spent neither in the queue nor at an engine."""
        elapsed = self.gateway.clock() - self.exchange.arrived_at
        overhead = elapsed - self._queue_seconds - self._upstream_seconds
        if self.exchange.config.expose_overhead_header:
            self.exchange.response_headers[b"x-llmflow-overhead-ms"] = b"%.3f" % (overhead * 1000)
        return overhead


def new_record(exchange: Exchange, caller: Caller, endpoint: str) -> Record:
    return Record(
        id=exchange.request_id,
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
