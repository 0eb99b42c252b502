"""Alerts that wait to be sent. They are database rows, so one replica alone raises and sends each."""

import uuid
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

from django.utils import timezone

from budgets.models import Alert, Budget
from budgets.money import gpu_hours
from budgets.periods import as_text

FIRST_RETRY = timedelta(seconds=30)
LONGEST_RETRY = timedelta(hours=1)
# About three days of trying.
MAX_ATTEMPTS = 80
# How long a replica has to send an alert that it claimed. After that, another may claim it.
CLAIM_TIMEOUT = timedelta(minutes=5)


def raise_alerts(budgets: Iterable[Budget], channels: Sequence[str]) -> None:
    """The budgets come from `with_spend`."""
    crossed = [(budget, event) for budget in budgets for event in _events(budget)]
    if not crossed:
        return
    recent = Alert.objects.filter(
        budget__in={budget.pk for budget, _ in crossed},
        period_start__gte=min(budget.period_start for budget, _ in crossed),
    )
    raised = set(recent.values_list("budget", "event", "period", "period_start", "channel"))
    new = [
        Alert(
            budget=budget,
            event=event,
            period=budget.period,
            period_start=budget.period_start,
            channel=channel,
            content=_content(budget, event),
            due_at=budget.as_of,
        )
        for budget, event in crossed
        for channel in channels
        if (budget.pk, event, budget.period, budget.period_start, channel) not in raised
    ]
    Alert.objects.bulk_create(new, ignore_conflicts=True)


def claim(channel: str) -> Alert | None:
    """Takes the alert that has been due longest. None if none is due, or another replica was quicker."""
    now = timezone.now()
    due = Alert.objects.filter(channel=channel, due_at__lte=now)
    if (alert := due.order_by("due_at", "pk").first()) is None:
        return None
    alert.attempts += 1
    return (
        alert if due.filter(pk=alert.pk).update(due_at=now + CLAIM_TIMEOUT, attempts=alert.attempts) else None
    )


def mark_sent(alert: Alert) -> None:
    Alert.objects.filter(pk=alert.pk).update(due_at=None, sent_at=timezone.now(), last_error="")


def mark_failed(alert: Alert, reason: str) -> None:
    wait = min(FIRST_RETRY * 2 ** min(alert.attempts - 1, 10), LONGEST_RETRY)
    due_at = timezone.now() + wait if alert.attempts < MAX_ATTEMPTS else None
    Alert.objects.filter(pk=alert.pk).update(due_at=due_at, last_error=reason[:200])


def _events(budget: Budget) -> list[str]:
    thresholds = {Alert.Event.SOFT_LIMIT: budget.soft_limit, Alert.Event.EXHAUSTED: budget.effective_limit}
    # A limit of 0 blocks a scope on purpose, so it raises no alert in each new period.
    return [event.value for event, threshold in thresholds.items() if threshold and budget.spent >= threshold]


def _content(budget: Budget, event: str) -> dict[str, Any]:
    amounts = {name: getattr(budget, name) for name in ("spent", "soft_limit", "max_cost", "effective_limit")}
    return {
        "id": f"alert-{uuid.uuid4().hex}",
        "event": event,
        **{name: getattr(budget, name) for name in ("kind", "name", "model", "period")},
        **{name: cost and float(gpu_hours(cost)) for name, cost in amounts.items()},
        "period_start": as_text(budget.period_start.timestamp()),
        "resets_at": as_text(budget.resets_at.timestamp()),
        "text": _summary(budget, event),
    }


def _summary(budget: Budget, event: str) -> str:
    state = "is spent" if event == Alert.Event.EXHAUSTED else "has reached its soft limit"
    spent, limit = (f"{gpu_hours(cost).normalize():f}" for cost in (budget.spent, budget.effective_limit))
    return f"The budget of {budget} {state}: {spent} of {limit} GPU-hours this {budget.period}."
