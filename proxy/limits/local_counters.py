"""The counters of a single process. No method waits, which makes each atomic."""

import time
from collections.abc import Callable, Sequence

from budgets.periods import Window
from proxy.limits.caps import Balance, Cap, Shortfall, shortfall_of
from proxy.limits.counters import Admission
from proxy.limits.local_rates import LocalRates
from proxy.limits.rate_status import RateStatus


class LocalCounters:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._rates = LocalRates(clock)
        self._spent: dict[tuple[int, Window], int] = {}
        self._held: dict[int, int] = {}
        self._admitted: dict[str, RateStatus] = {}
        self._holds: dict[str, tuple[Sequence[Cap], int]] = {}

    def require_ready(self) -> None:
        pass

    async def admit(self, admission: Admission, caps: Sequence[Cap]) -> tuple[RateStatus, Shortfall | None]:
        if shortfall := shortfall_of(caps, map(self._balance, caps)):
            return self._rates.look(admission.key_id, admission.limits), shortfall
        status = self._rates.take(admission.key_id, admission.limits, admission.tokens)
        if not status.refused_by:
            self._admitted[admission.id] = status
        return status, None

    async def hold(self, admission: Admission, caps: Sequence[Cap], amount: int) -> Shortfall | None:
        if shortfall := shortfall_of(caps, map(self._balance, caps)):
            return shortfall
        self._holds[admission.id] = (caps, amount)
        self._add_held(caps, amount)
        return None

    async def settle(self, admission: Admission, used_tokens: int, caps: Sequence[Cap], cost: int) -> None:
        if status := self._admitted.pop(admission.id, None):
            self._rates.settle(status, used_tokens)
        held_on, amount = self._holds.pop(admission.id, ((), 0))
        self._add_held(held_on, -amount)
        for cap in caps:
            tally = (cap.budget.id, cap.window)
            self._spent[tally] = max(0, self._spent.get(tally, 0) + cost)

    async def settled(self) -> None:
        pass

    async def catch_up(self, spends: Sequence[tuple[Cap, int]]) -> None:
        now = time.time()
        self._spent = {tally: spent for tally, spent in self._spent.items() if tally[1].end > now}
        for cap, spent in spends:
            tally = (cap.budget.id, cap.window)
            self._spent[tally] = max(self._spent.get(tally, 0), spent)

    async def balances(self, caps: Sequence[Cap]) -> list[Balance]:
        return list(map(self._balance, caps))

    def _balance(self, cap: Cap) -> Balance:
        return Balance(self._spent.get((cap.budget.id, cap.window), 0), self._held.get(cap.budget.id, 0))

    def _add_held(self, caps: Sequence[Cap], amount: int) -> None:
        for cap in caps:
            if held := self._held.pop(cap.budget.id, 0) + amount:
                self._held[cap.budget.id] = held
