"""Budgets as one request found them, and the refusal that follows."""

import time
from collections.abc import Iterable
from typing import NamedTuple, Self

from budgets.models import Budget
from budgets.periods import Window, as_text
from llmflow.core import config
from proxy.errors import ApiError

# Redis counts in 64 bits, however much has been credited.
MAX_LIMIT = 4 * 10**18


class Cap(NamedTuple):
    """A budget's limit in its current period. Spend is counted by budget and period, and holds by budget."""

    budget: Budget
    window: Window
    # What the counters may reach. They count requests alone, so the adjustments are taken off this.
    limit: int
    adjusted: int = 0

    @classmethod
    def of(cls, budget: Budget, moment: float) -> Self:
        """A grant that is not in force has nothing to give."""
        window = budget.window_at(moment)
        adjusted = budget.adjusted
        if adjusted and window != budget.window_at(budget.as_of.timestamp()):
            adjusted = 0
        limit = budget.limit_at(moment) - adjusted if window.start <= moment < window.end else 0
        return cls(budget, window, min(max(0, limit), MAX_LIMIT), adjusted)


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
        now, start = time.time(), self.cap.window.start
        wait: float | None = None
        if not budget.is_grant:
            wait = end - now
            message = (
                f"The budget of {budget} is spent for this {budget.period}. "
                f"It resets at {as_text(end)}, and an admin can raise it before then."
            )
        else:
            if now < start:
                wait, state = start - now, f"starts at {as_text(start)}"
            else:
                state = f"ended at {as_text(end)}" if end <= now else "is spent"
            message = (
                f"The grant of {budget} {state}, and no other in force has anything left. "
                "An admin can add to a grant, or add another."
            )
        message += f" Ask for more at {config.current().public_url or ''}/console/ask"
        code = "insufficient_quota"
        return ApiError(status_if_spent, code, message, type=code, retry_after=wait, should_retry=False)


def shortfall_of(caps: Iterable[Cap], balances: Iterable[Balance]) -> Shortfall | None:
    """Of several, an exhausted budget is named, and of those the one that resets last."""
    shortfalls = [
        Shortfall(cap, spent >= cap.limit)
        for cap, (spent, held) in zip(caps, balances, strict=True)
        if spent + held >= cap.limit
    ]
    return max(shortfalls, key=lambda found: (found.exhausted, found.cap.window.end), default=None)
