"""The counters of a single process. No method waits, which makes each atomic."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from accounts.callers import Bucket
from budgets.periods import Window, window_of
from proxy.limits.caps import Balance, Cap, Shortfall, shortfall_of
from proxy.limits.counters import Admission, Ahead, Hold, OnTopUp, Verdict
from proxy.limits.local_rates import LocalRates
from proxy.limits.rate_status import RateStatus, top_up_refusal


class LocalCounters:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._rates = LocalRates(clock)
        self._spent: dict[tuple[int, Window], int] = {}
        # The ledger's latest figures, for the budgets that have had provisional spend.
        self._stored: dict[tuple[int, Window], int] = {}
        self._provisional: dict[str, tuple[Sequence[Cap], int]] = {}
        self._held: dict[int, int] = {}
        self._holds: dict[str, tuple[Sequence[Cap], int]] = {}
        self._next_pruning = 0

    def require_ready(self) -> None:
        pass

    def foresee(self, buckets: Sequence[Bucket], caps: Sequence[Cap]) -> Verdict:
        return self._rates.foresee(buckets), self._shortfall(caps)

    async def admit(self, admission: Admission, caps: Sequence[Cap], ahead: Ahead = None) -> Verdict:
        standings, shortfall = self._rates.look(admission), self._shortfall(caps)
        if is_taken := not (shortfall or any(standing.exceeded for standing in standings)):
            self._rates.take(admission)
        return RateStatus(standings, admission.tokens, is_taken), shortfall

    async def hold(self, admission: Admission, caps: Sequence[Cap], amount: int) -> Shortfall | None:
        if shortfall := self._shortfall(caps):
            return shortfall
        self._put_hold(admission.id, caps, amount)
        return None

    def held_on(self, request_id: str) -> Sequence[Cap]:
        return self._holds[request_id][0] if request_id in self._holds else ()

    def top_up(self, hold: Hold, on_answer: OnTopUp) -> None:
        if shortfall := shortfall_of(hold.caps, [self._balance_but_largest(cap, hold) for cap in hold.caps]):
            on_answer(shortfall)
        elif bucket := self._rates.top_up(hold.admission):
            on_answer(top_up_refusal(bucket))
        else:
            self._put_hold(hold.admission.id, hold.caps, hold.amount)
            on_answer(None)

    async def settle(self, admission: Admission, used_tokens: int, caps: Sequence[Cap], cost: int) -> None:
        self._rates.settle(admission.id, used_tokens)
        self._release_hold(admission.id)
        for cap in caps:
            tally = (cap.budget.id, cap.window)
            self._spent[tally] = max(0, self._spent.get(tally, 0) + cost)

    def spend_provisionally(self, request_id: str, caps: Sequence[Cap], cost: int) -> None:
        self._provisional[request_id] = (caps, cost)
        for cap in caps:
            tally = (cap.budget.id, cap.window)
            self._spent[tally] = self._spent.get(tally, 0) + cost
            self._stored.setdefault(tally, 0)

    def end_provisional(self, request_id: str, *, is_stored: bool) -> None:
        caps, cost = self._provisional.pop(request_id)
        for cap in () if is_stored else caps:
            tally = (cap.budget.id, cap.window)
            self._spent[tally] = max(self._stored.get(tally, 0), self._spent.get(tally, 0) - cost)

    def in_flight(self, buckets: Sequence[Bucket]) -> AbstractContextManager[None]:
        return self._rates.in_flight(buckets)

    async def settled(self) -> None:
        pass

    async def catch_up(self, spends: Sequence[tuple[Cap, int]]) -> None:
        if (now := time.time()) >= self._next_pruning:
            self._spent = {tally: spent for tally, spent in self._spent.items() if tally[1].end > now}
            self._stored = {tally: spent for tally, spent in self._stored.items() if tally[1].end > now}
            self._next_pruning = window_of("day", now).end
        for cap, spent in spends:
            tally = (cap.budget.id, cap.window)
            self._spent[tally] = max(self._spent.get(tally, 0), spent)
            if tally in self._stored:
                self._stored[tally] = max(self._stored[tally], spent)

    async def balances(self, caps: Sequence[Cap]) -> list[Balance]:
        return list(map(self._balance, caps))

    def _balance(self, cap: Cap) -> Balance:
        return Balance(self._spent.get((cap.budget.id, cap.window), 0), self._held.get(cap.budget.id, 0))

    def _shortfall(self, caps: Sequence[Cap]) -> Shortfall | None:
        return shortfall_of(caps, map(self._balance, caps)) if caps else None

    def _balance_but_largest(self, cap: Cap, hold: Hold) -> Balance:
        """What it would be with this hold in place of the request's present one, less the largest hold."""
        amounts = [hold.amount] + [
            amount
            for request_id, (caps, amount) in self._holds.items()
            if request_id != hold.admission.id and any(other.budget.id == cap.budget.id for other in caps)
        ]
        return self._balance(cap)._replace(held=sum(amounts) - max(amounts))

    def _put_hold(self, request_id: str, caps: Sequence[Cap], amount: int) -> None:
        self._release_hold(request_id)
        self._holds[request_id] = (caps, amount)
        self._add_held(caps, amount)

    def _release_hold(self, request_id: str) -> None:
        if hold := self._holds.pop(request_id, None):
            self._add_held(hold[0], -hold[1])

    def _add_held(self, caps: Sequence[Cap], amount: int) -> None:
        for cap in caps:
            if held := self._held.pop(cap.budget.id, 0) + amount:
                self._held[cap.budget.id] = held
