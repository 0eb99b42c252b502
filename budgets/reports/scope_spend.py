"""What scopes have spent lately. It is read from `ScopeSpend`, at one index lookup for each scope."""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta

from django.db.models import BigIntegerField, Case, OuterRef, Q, QuerySet, Subquery, Sum, Value, When
from django.db.models.functions import Coalesce
from django.utils import timezone

from accounts.actor import Actor
from budgets.models import Budget, Period, ScopeSpend
from budgets.models.budgets import BudgetQuerySet
from budgets.periods import HOUR, as_datetime, window_of

# A rate of spending is averaged over this many days, today included, so that a weekend does not hide it.
RATE_DAYS = 7


def spend_of(scopes: Collection[str], periods: Sequence[str], now: float) -> dict[str, dict[str, int]]:
    """Each scope's spend so far in each of the periods ("day", "week" or "month"), in one query."""
    starts = {period: as_datetime(window_of(period, now).start) for period in periods}
    days = ScopeSpend.objects.filter(scope__in=scopes, start__range=(min(starts.values()), as_datetime(now)))
    sums = {period: Sum("cost", filter=Q(start__gte=start), default=0) for period, start in starts.items()}
    found = {scope: costs for scope, *costs in days.values_list("scope").annotate(**sums)}
    return {scope: dict(zip(periods, found.get(scope, [0] * len(periods)), strict=True)) for scope in scopes}


def spend_by_period(scope: str, now: float) -> dict[str, int]:
    """One scope's spend in the current day, week and month."""
    return spend_of([scope], Period.values, now)[scope]


def with_spend(budgets: BudgetQuerySet, now: datetime) -> BudgetQuerySet:
    """Fills in each budget's `spent` and `as_of` within the same query, however many budgets there are."""
    windows = {period: window_of(period, now.timestamp()) for period in Period.values}
    since, until = (
        Case(*(When(period=name, then=Value(as_datetime(ends[side]))) for name, ends in windows.items()))
        for side in (0, 1)
    )
    days = ScopeSpend.objects.filter(
        scope=OuterRef("scope"), start__gte=OuterRef("since"), start__lt=OuterRef("until")
    )
    spent = Case(When(model="", then=_total(days)), default=_total(days.filter(model=OuterRef("model"))))
    fields = {"spent": Coalesce(spent, 0, output_field=BigIntegerField()), "as_of": Value(now)}
    return budgets.select_related("user").alias(since=since, until=until).annotate(**fields)


def spending_rates(budgets: Sequence[Budget], now: datetime) -> list[float]:
    """Nano-GPU-hours a second against each budget, in one query. The budgets come from `with_spend`."""
    since = now - timedelta(days=RATE_DAYS)
    days = list(ScopeSpend.objects.filter(scope__in={budget.scope for budget in budgets}, start__gt=since))
    return [_rate(budget, days) for budget in budgets]


def _total(days: QuerySet[ScopeSpend]) -> Subquery:
    return Subquery(days.values("scope").annotate(total=Sum("cost")).values("total"))


def _rate(budget: Budget, days: Iterable[ScopeSpend]) -> float:
    """The average since the first of these days with any spend. A daily budget counts today alone."""
    own = [day for day in days if day.scope == budget.scope and budget.model in ("", day.model)]
    if budget.period == Period.DAY:
        own = [day for day in own if day.start == budget.period_start]
    if not own:
        return 0
    elapsed = (budget.as_of - min(day.start for day in own)).total_seconds()
    return sum(day.cost for day in own) / max(elapsed, HOUR)


def budgets_with_spend(actor: Actor) -> BudgetQuerySet:
    """The actor's budgets with `spent`, `effective_limit` and `resets_at`, in one query."""
    return with_spend(Budget.objects.visible_to(actor), timezone.now())


def all_budgets_with_spend() -> list[Budget]:
    return list(with_spend(Budget.objects.all(), timezone.now()))
