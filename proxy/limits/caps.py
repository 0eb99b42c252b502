"""Budgets as one request found them, and the refusal that follows."""

import time
from collections.abc import Iterable
from typing import NamedTuple, Self

from budgets.models import Budget
from budgets.periods import Window, as_text, window_of
from proxy.errors import ApiError


class Cap(NamedTuple):
    """A budget's limit in its current period. Spend is counted by budget and period, and holds by budget."""

    budget: Budget
    window: Window
    limit: int

    @classmethod
    def of(cls, budget: Budget, moment: float) -> Self:
        return cls(budget, window_of(budget.period, moment), budget.limit_at(moment))


class Balance(NamedTuple):
    spent: int = 0
    held: int = 0


class Shortfall(NamedTuple):
    """A budget with nothing left."""

    cap: Cap
    # False when it is only holds that fill the budget.
    exhausted: bool

    def refusal(self, status_if_spent: int) -> ApiError:
        budget, end = self.cap.budget, self.cap.window.end
        if not self.exhausted:
            message = (
                f"What is left of the budget of {budget} is held for running requests. "
                "Try again shortly; a lower max_tokens holds less."
            )
            return ApiError(429, "budget_held", message, retry_after=1, should_retry=True)
        message = (
            f"The budget of {budget} is spent for this {budget.period}. "
            f"It resets at {as_text(end)}, and an admin can raise it before then."
        )
        code, wait = "insufficient_quota", end - time.time()
        return ApiError(status_if_spent, code, message, type=code, retry_after=wait, should_retry=False)


def shortfall_of(caps: Iterable[Cap], balances: Iterable[Balance]) -> Shortfall | None:
    """Of several, an exhausted budget is named, and of those the one that resets last."""
    shortfalls = [
        Shortfall(cap, spent >= cap.limit)
        for cap, (spent, held) in zip(caps, balances, strict=True)
        if spent + held >= cap.limit
    ]
    return max(shortfalls, key=lambda found: (found.exhausted, found.cap.window.end), default=None)
