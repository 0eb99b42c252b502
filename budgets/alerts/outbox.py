"""Alerts that wait to be sent. They are database rows, so one replica alone raises and sends each."""

from collections.abc import Iterable, Sequence
from datetime import timedelta

from django.db.models import Max
from django.utils import timezone

from budgets.admins import RELATED
from budgets.alerts import events
from budgets.fullness import scope_in_service
from budgets.models import REPEATING, Alert, Budget
from budgets.wording import title_of

FIRST_RETRY = timedelta(seconds=30)
LONGEST_RETRY = timedelta(hours=1)
# About three days of trying.
MAX_ATTEMPTS = 80
# How long a replica has to send an alert that it claimed. After that, another may claim it.
CLAIM_TIMEOUT = timedelta(minutes=5)
# From the start of its period. It must outlast a month, or the alert would be raised again.
KEPT_FOR = timedelta(days=60)


def raise_alerts(budgets: Iterable[Budget], channels: Sequence[str]) -> None:
    """The budgets come from `with_spend`."""
    if not (crossed := [(budget, *found) for budget in budgets for found in events.due_for(budget)]):
        return
    concerned = Budget.objects.filter(pk__in={budget.pk for budget, *_ in crossed})
    recent = Alert.objects.filter(
        budget__in=concerned, period_start__gte=min(budget.period_start for budget, *_ in crossed)
    )
    identity = ("budget", "event", "period", "period_start", "channel")
    raised = {
        tuple(row): highest for *row, highest in recent.values_list(*identity).annotate(Max("threshold"))
    }
    new = [
        (budget, event, threshold, channel)
        for budget, event, threshold in crossed
        for channel in channels
        # The copies of a team's default would flood a chat. Only their holders are told.
        if not (budget.default_id and channel == Alert.Channel.WEBHOOK)
        and threshold > raised.get((budget.pk, event, budget.period, budget.period_start, channel), -1)
    ]
    if not new:
        return
    named = concerned.filter(scope_in_service(timezone.now())).select_related(*RELATED).in_bulk()
    alerts = [
        Alert(
            budget=budget,
            event=event,
            period=budget.period,
            period_start=budget.period_start,
            threshold=threshold,
            channel=channel,
            content=events.content_of(budget, event, title_of(named[budget.pk])),
            due_at=budget.as_of,
        )
        for budget, event, threshold, channel in new
        if budget.pk in named
    ]
    Alert.objects.bulk_create(alerts, ignore_conflicts=True)


def forget_old() -> None:
    """A grant's alerts stay, since its one period can last for years."""
    Alert.objects.filter(period__in=REPEATING, period_start__lt=timezone.now() - KEPT_FOR).delete()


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
