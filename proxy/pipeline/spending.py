"""One request's dealings with its caller's rate limits and budgets."""

import time
from collections.abc import Callable, Collection, Sequence

from accounts.callers import Caller
from budgets.ledger import Record
from budgets.ledger.scopes import scopes_of
from proxy.endpoints.prepared import PreparedRequest
from proxy.errors import ApiError
from proxy.limits.caps import Cap, Shortfall
from proxy.limits.counters import Admission, Ahead, Hold, Verdict
from proxy.limits.estimates import advance_for, can_top_up, hold_for, most_output, step_of
from proxy.limits.grants import GrantChoice
from proxy.pipeline.batch_line import BatchLine
from proxy.pipeline.parts import Parts


class Spending:
    # Set by `admit`.
    _request: PreparedRequest

    def __init__(
        self,
        parts: Parts,
        caller: Caller,
        record: Record,
        headers: dict[bytes, bytes],
        line: BatchLine | None = None,
    ) -> None:
        self._line = line
        self._parts, self._caller, self._record, self._headers = parts, caller, record, headers
        self._scopes: list[str] = []
        # Settled on admission. Otherwise a budget that is set later would hold a step that nothing tops up.
        self.is_topped_up = False
        # Set once the counters have been asked for anything.
        self._admission: Admission | None = None
        self._is_admitted = self._is_settled = False

    def refuse_early(self) -> None:
        """Raises a refusal that needs neither the body nor a round trip. Set the record's tags first."""
        parts, buckets = self._parts, self._caller.buckets
        self._scopes = scopes_of(self._record)
        caps: Sequence[Cap] = ()
        if parts.budgets.are_current:
            self._require_own_tags()
            caps = self._choice().caps
        if caps or buckets:
            rates, shortfall = verdict = parts.counters.foresee(buckets, caps)
            if shortfall or any(standing.exceeded for standing in rates.standings):
                self._follow(verdict)
        if not self._line:
            parts.refused_bodies.require_allowance(self._caller)

    async def require_counts(self) -> None:
        """Raises a 503 unless the limits and budgets can be enforced."""
        self._parts.counters.require_ready()
        await self._parts.budgets.require_current(self._scopes)
        self._require_own_tags()

    async def admit(self, request: PreparedRequest, ahead: Ahead) -> None:
        self._request, self.is_topped_up = request, can_top_up(request) and self.is_limited
        if self._line and self._line.was_cut_short:
            self.is_topped_up = False
        choice = self._choice()
        # A request that falls back is admitted only once. Its hold meets the other model's budgets.
        if not self._is_admitted and (choice.caps or self._caller.buckets):
            counters, admission = self._parts.counters, self._open_admission()
            verdict = await counters.admit(admission, choice.caps, ahead)
            while verdict[1] and choice.move_on(verdict[1]):
                verdict = await counters.admit(admission, choice.caps, ahead)
            self._follow(verdict)
            self._is_admitted = True

    def first_hold(self) -> Hold | None:
        return self._hold_on(caps) if (caps := self._choice().caps) else None

    async def place_hold(self) -> None:
        if not (choice := self._choice()).caps:
            return
        while shortfall := await self._parts.counters.hold(*self._hold_on(choice.caps)):
            if not choice.move_on(shortfall):
                raise shortfall.refusal(self._parts.config.spent_budget_status)
        if self._line:
            await self._leave_half(choice.caps)
        self._note_grants()

    async def release_hold(self) -> None:
        record, counters = self._record, self._parts.counters
        record.grants, record.grant = None, ""
        if counters.held_on(record.id):
            await counters.hold(self._open_admission(), (), 0)

    @property
    def is_limited(self) -> bool:
        """Whether a budget or `tpm` limits the request's tokens."""
        return any(bucket.limits.tpm for bucket in self._caller.buckets) or bool(self._caps(time.time()))

    @property
    def first_output(self) -> int:
        """The output tokens that are covered from the start."""
        most = most_output(self._request)
        return min(most, step_of(self._request)) if self.is_topped_up else most

    def top_up(self, output: int, on_answer: Callable[[ApiError | None], None]) -> None:
        """Asks to cover so many tokens of output. The answer is None, or the error to end it with."""

        counters = self._parts.counters
        admission = self._open_admission()._replace(advance=advance_for(self._request, output))
        choice = self._choice({cap.budget.id for cap in counters.held_on(admission.id)})

        def ask() -> None:
            counters.top_up(Hold(admission, choice.caps, hold_for(self._request, output)), follow)

        def follow(refusal: Shortfall | ApiError | None) -> None:
            # Once the request has been settled, a new hold would never be given back.
            if not self._is_settled:
                if refusal is None:
                    self._note_grants()
                elif isinstance(refusal, Shortfall) and choice.move_on(refusal):
                    ask()
                    return
            status = self._parts.config.spent_budget_status
            if error := refusal.refusal(status) if isinstance(refusal, Shortfall) else refusal:
                error.message = f"The answer was cut short. {error.message}"
            on_answer(error)

        ask()

    async def settle(self, tokens: int, cost: int) -> None:
        self._is_settled = True
        caps = self._parts.budgets.charged_for(self._scopes, self._record) if cost else []
        if caps or self._admission:
            await self._parts.counters.settle(self._open_admission(), tokens, caps, cost)

    async def _leave_half(self, caps: Sequence[Cap]) -> None:
        """A line runs beside others only while half of what is left is free for interactive requests."""
        own = self._hold_on(caps).amount
        for cap, (spent, held) in zip(caps, await self._parts.counters.balances(caps), strict=True):
            if held > own and spent + 2 * held > cap.limit:
                raise Shortfall(cap, exhausted=False).refusal(self._parts.config.spent_budget_status)

    def _follow(self, verdict: Verdict) -> None:
        rates, shortfall = verdict
        self._headers |= rates.headers()
        if shortfall:
            raise shortfall.refusal(self._parts.config.spent_budget_status)
        if not (rates.is_taken or self._line):
            self._parts.refused_calls.note(rates)
        rates.require_room()

    def _require_own_tags(self) -> None:
        if self._record.tags:
            self._parts.budgets.require_own_tags(self._record)

    def _choice(self, held: Collection[int] = ()) -> GrantChoice:
        now = time.time()
        return GrantChoice(self._caps(now), self._parts.counters, now, held)

    def _hold_on(self, caps: Sequence[Cap]) -> Hold:
        return Hold(self._open_admission(), caps, hold_for(self._request, self.first_output))

    def _note_grants(self) -> None:
        """The whole cost goes to the grants that have the hold, which may have been placed with the slot."""
        record, parts = self._record, self._parts
        codes = parts.budgets.codes_of(self._scopes, parts.counters.held_on(record.id))
        record.grants, record.grant = codes or None, next(iter(codes.values()), "")

    def _caps(self, now: float) -> list[Cap]:
        """Asked anew at each step, since a period may end or a budget change while the request runs.

        Until the record has a model, these are the budgets that cover every model.
        """
        return self._parts.budgets.caps(self._scopes, self._record.model, now)

    def _open_admission(self) -> Admission:
        if self._admission is None:
            request, buckets = self._request, self._caller.buckets
            advance = advance_for(request, self.first_output) if buckets else 0
            # All that a line takes has to fit in its half of `tpm`.
            tokens = advance if self._line else min(request.expected_tokens, advance)
            self._admission = Admission(self._record.id, buckets, tokens, advance)
        return self._admission
