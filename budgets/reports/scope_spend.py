"""What scopes have spent lately. It is read from `ScopeSpend`, at one index lookup for each scope."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import date, datetime, timedelta
from typing import NamedTuple

from django.db.models import F, Q, Sum, Value
from django.utils import timezone

from accounts.actor import Actor
from accounts.models.names import NO_RENAMES, Names
from budgets.ledger.scopes import spellings_of
from budgets.models import REPEATING, Budget, Period, ScopeKind, ScopeSpend
from budgets.models.budgets import BudgetQuerySet
from budgets.periods import HOUR, days_of, local_day, midnight
from budgets.reports.budget_spend import BudgetSpend

# A rate of spending is averaged over this many days, today included, so that a weekend does not hide it.
RATE_DAYS = 7


class _Day(NamedTuple):
    day: date
    model: str
    grant: str
    # Without adjustments, which say nothing of a rate.
    cost: int


def spend_of(
    scopes: Collection[str], periods: Sequence[str], now: float, names: Names
) -> dict[str, dict[str, int]]:
    """Each scope's spend so far in each of the periods ("day", "week" or "month"), in one query."""
    today = local_day(now)
    starts = {period: days_of(period, today)[0] for period in periods}
    meant = {spelling: scope for scope in scopes for spelling in spellings_of(scope, names)}
    days = ScopeSpend.objects.filter(scope__in=meant, day__range=(min(starts.values()), today))
    sums = {
        f"this_{period}": Sum("cost", filter=Q(day__gte=start), default=0) for period, start in starts.items()
    }
    spent = {scope: dict.fromkeys(periods, 0) for scope in scopes}
    for spelling, *costs in days.values_list("scope").annotate(**sums):
        for period, cost in zip(periods, costs, strict=True):
            spent[meant[spelling]][period] += cost
    return spent


def spend_by_period(scope: str, now: float) -> dict[str, int]:
    """A key's spend in the current day, week and month."""
    return spend_of([scope], REPEATING, now, NO_RENAMES)[scope]


def with_spend(budgets: BudgetQuerySet, now: datetime) -> BudgetQuerySet:
    """Fills in each budget's `spent`, `adjusted` and `as_of` within the same query."""
    today = local_day(now.timestamp())
    spent, adjusted = BudgetSpend("cost", today), BudgetSpend("adjusted", today)
    fields = {"spent": spent, "adjusted": adjusted, "as_of": Value(now)}
    return budgets.select_related("user", "org").annotate(**fields)


def spending_rates(budgets: Sequence[Budget], now: datetime, names: Names) -> list[float]:
    """Nano-GPU-hours a second against each budget. The budgets come from `with_spend`."""
    since = local_day(now.timestamp()) - timedelta(days=RATE_DAYS)
    meant = {spelling: budget.scope for budget in budgets for spelling in spellings_of(budget.scope, names)}
    used = ScopeSpend.objects.filter(scope__in=meant, day__gt=since).exclude(cost=F("adjusted"))
    days = defaultdict(list)
    for scope, day, model, grant, cost in used.values_list(
        "scope", "day", "model", "grant", F("cost") - F("adjusted")
    ):
        days[meant[scope]].append(_Day(day, names.current("model", model), grant, cost))
    return [_rate(budget, days[budget.scope]) for budget in budgets]


def _rate(budget: Budget, days: Iterable[_Day]) -> float:
    """The average since the first of these days with any usage. A daily budget counts today alone."""
    now = budget.as_of.timestamp()
    own = [day for day in days if budget.model in ("", day.model)]
    if budget.is_grant:
        own = [day for day in own if day.grant == budget.label]
    elif budget.period == Period.DAY:
        own = [day for day in own if day.day == local_day(now)]
    if not own:
        return 0
    elapsed = now - midnight(min(day.day for day in own))
    return sum(day.cost for day in own) / max(elapsed, HOUR)


def refusing(budgets: Iterable[Budget]) -> list[Budget]:
    """Those that have nothing left, less the grants for which another of their scope stands in.

    The budgets come from `with_spend`, with all the grants of each scope.
    """
    empty, funded = [], set()
    for budget in budgets:
        if budget.spent >= budget.effective_limit or not budget.is_in_force_at(budget.as_of.timestamp()):
            empty.append(budget)
        elif budget.is_grant:
            funded.add((budget.scope, budget.model))
    return [
        budget
        for budget in empty
        if budget.kind != ScopeKind.MEMBERS
        and not (budget.is_grant and funded & {(budget.scope, ""), (budget.scope, budget.model)})
    ]


def budgets_with_spend(actor: Actor) -> BudgetQuerySet:
    """The actor's budgets with `spent`, `effective_limit` and `resets_at`, in one query."""
    return with_spend(Budget.objects.visible_to(actor), timezone.now())


def budgets_on(scopes: Collection[str]) -> list[Budget]:
    """With a team's defaults come the budgets of its people."""
    found = Budget.objects.filter(scope__in=scopes)
    if any(scope.startswith("members:") for scope in scopes):
        found |= Budget.objects.under_defaults(scopes)
    return list(with_spend(found, timezone.now()))


def budgets_after(last_id: int, count: int, now: datetime) -> list[Budget]:
    return list(with_spend(Budget.objects.filter(pk__gt=last_id), now).order_by("pk")[:count])
