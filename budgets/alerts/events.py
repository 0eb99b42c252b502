"""Which alerts a budget is due, and what they say."""

import uuid
from collections.abc import Iterator
from typing import Any

from budgets.fullness import NEARLY_SPENT, is_expiring
from budgets.models import Alert, Budget
from budgets.money import gpu_hours
from budgets.periods import as_text
from budgets.wording import in_money

Event = Alert.Event

_STATES: dict[str, str] = {
    Event.SOFT_LIMIT: "has reached its soft limit",
    Event.NEARLY_SPENT: "is nearly spent",
    Event.EXHAUSTED: "is spent",
    Event.GRANT_EXPIRING: "is about to expire",
}


def due_for(budget: Budget) -> Iterator[tuple[str, int]]:
    """Each event with its threshold, so that a raised limit or a later end is told of again."""
    spent, limit = budget.spent, budget.effective_limit
    # A limit of 0 bars a scope on purpose, so it raises no alert in each new period.
    if not (limit and budget.is_in_force_at(budget.as_of.timestamp())):
        return
    if budget.soft_limit and spent >= budget.soft_limit:
        yield Event.SOFT_LIMIT, 0
    if spent >= limit:
        yield Event.EXHAUSTED, limit
        return
    # A soft limit stands in for this warning, but not once an increase has left it behind.
    if spent >= NEARLY_SPENT * limit and (not budget.soft_limit or limit > budget.max_cost):
        yield Event.NEARLY_SPENT, limit
    if is_expiring(budget):
        yield Event.GRANT_EXPIRING, int(budget.resets_at.timestamp())


def content_of(budget: Budget, event: str, title: str) -> dict[str, Any]:
    amounts = {name: getattr(budget, name) for name in ("spent", "soft_limit", "max_cost", "effective_limit")}
    return {
        "id": f"alert-{uuid.uuid4().hex}",
        "event": event,
        **{name: getattr(budget, name) for name in ("kind", "name", "model", "label", "period")},
        **{name: cost and float(gpu_hours(cost)) for name, cost in amounts.items()},
        "period_start": as_text(budget.period_start.timestamp()),
        "resets_at": as_text(budget.resets_at.timestamp()),
        "text": _summary(budget, event, title),
    }


def _summary(budget: Budget, event: str, title: str) -> str:
    spent, limit = (f"{gpu_hours(cost).normalize():f}" for cost in (budget.spent, budget.effective_limit))
    money = in_money(budget.effective_limit)
    amounts = f"{spent} of {limit} GPU-hours" + (f" ({money})" if money else "")
    when = "used" if budget.is_grant else "today" if budget.period == "day" else f"this {budget.period}"
    return f"{title[0].upper()}{title[1:]} {_STATES[event]}: {amounts} {when}."
