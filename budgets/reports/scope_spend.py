"""What scopes have spent lately. It is read from `ScopeSpend`, at one index lookup for each scope."""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any

from django.db.models import (
    BigIntegerField,
    Case,
    CharField,
    F,
    Func,
    OuterRef,
    Q,
    QuerySet,
    Subquery,
    Sum,
    Value,
    When,
)
from django.db.models.functions import Coalesce, Concat
from django.utils import timezone

from accounts.actor import Actor
from accounts.models.names import NO_RENAMES, Names, Rename
from budgets.ledger.scopes import NAMED_AFTER, spellings_of
from budgets.models import Budget, Period, ScopeSpend
from budgets.models.budgets import BudgetQuerySet
from budgets.periods import HOUR, as_datetime, window_of

# A rate of spending is averaged over this many days, today included, so that a weekend does not hide it.
RATE_DAYS = 7


def spend_of(
    scopes: Collection[str], periods: Sequence[str], now: float, names: Names
) -> dict[str, dict[str, int]]:
    """Each scope's spend so far in each of the periods ("day", "week" or "month"), in one query."""
    starts = {period: as_datetime(window_of(period, now).start) for period in periods}
    meant = {spelling: scope for scope in scopes for spelling in spellings_of(scope, names)}
    days = ScopeSpend.objects.filter(scope__in=meant, start__range=(min(starts.values()), as_datetime(now)))
    sums = {period: Sum("cost", filter=Q(start__gte=start), default=0) for period, start in starts.items()}
    spent = {scope: dict.fromkeys(periods, 0) for scope in scopes}
    for spelling, *costs in days.values_list("scope").annotate(**sums):
        for period, cost in zip(periods, costs, strict=True):
            spent[meant[spelling]][period] += cost
    return spent


def spend_by_period(scope: str, now: float) -> dict[str, int]:
    """A key's spend in the current day, week and month."""
    return spend_of([scope], Period.values, now, NO_RENAMES)[scope]


def with_spend(budgets: BudgetQuerySet, now: datetime) -> BudgetQuerySet:
    """Fills in each budget's `spent` and `as_of` within the same query, however many budgets there are."""
    windows = {period: window_of(period, now.timestamp()) for period in Period.values}
    since, until = (
        Case(*(When(period=name, then=Value(as_datetime(ends[side]))) for name, ends in windows.items()))
        for side in (0, 1)
    )
    days = ScopeSpend.objects.filter(start__gte=OuterRef("since"), start__lt=OuterRef("until"))
    spent = _spent(days.filter(scope=OuterRef("scope"))) + _spent(days.filter(scope__in=_former_scopes()))
    account_kind = Case(*(When(kind=kind, then=Value(account)) for kind, account in NAMED_AFTER.items()))
    account = {"account_kind": account_kind, "account_name": Coalesce("org__name", "team__name")}
    fields = {"spent": spent, "as_of": Value(now)}
    return budgets.select_related("user").alias(since=since, until=until, **account).annotate(**fields)


def _former_scopes() -> QuerySet[Rename, Any]:
    """`spellings_of` in SQL, without the present one, for a query of `ScopeSpend` inside one of `Budget`."""
    kind, name, scope = (OuterRef(OuterRef(field)) for field in ("account_kind", "account_name", "scope"))
    renames = Rename.objects.filter(kind=kind, current=name).exclude(former=F("current"))
    current, former = (Concat(Value(":"), field) for field in ("current", "former"))
    return renames.values(scope=Func(scope, current, former, function="REPLACE", output_field=CharField()))


def _spent(days: QuerySet[ScopeSpend]) -> Coalesce:
    former_models = Rename.objects.filter(kind="model", current=OuterRef(OuterRef("model"))).values("former")
    on_model = days.filter(Q(model=OuterRef("model")) | Q(model__in=former_models))
    spent = Case(When(model="", then=_total(days)), default=_total(on_model))
    return Coalesce(spent, 0, output_field=BigIntegerField())


def spending_rates(budgets: Sequence[Budget], now: datetime) -> list[float]:
    """Nano-GPU-hours a second against each budget. The budgets come from `with_spend`."""
    since = now - timedelta(days=RATE_DAYS)
    names = Names.load()
    meant = {spelling: budget.scope for budget in budgets for spelling in spellings_of(budget.scope, names)}
    days = list(ScopeSpend.objects.filter(scope__in=meant, start__gt=since))
    for day in days:
        day.scope, day.model = meant[day.scope], names.current("model", day.model)
    return [_rate(budget, days) for budget in budgets]


def _total(days: QuerySet[ScopeSpend]) -> Subquery:
    # Django would group a `Sum` by some column, and a scope's spellings have none in common.
    return Subquery(days.values(total=Func("cost", function="SUM")))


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


def budgets_on(scopes: Collection[str]) -> list[Budget]:
    return list(with_spend(Budget.objects.filter(scope__in=scopes), timezone.now()))


def budgets_after(last_id: int, count: int, now: datetime) -> list[Budget]:
    return list(with_spend(Budget.objects.filter(pk__gt=last_id), now).order_by("pk")[:count])
