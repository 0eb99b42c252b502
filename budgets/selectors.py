"""What has been spent against the budgets, as far as the database knows."""

from django.db.models import Q, Sum
from django.utils import timezone

from accounts.actor import Actor
from budgets.models import Budget, Period, ScopeSpend
from budgets.models.budgets import BudgetQuerySet
from budgets.periods import as_datetime, window_of


def standings(actor: Actor) -> BudgetQuerySet:
    """The actor's budgets with `spent`, `effective_limit` and `resets_at`, in one query."""
    return Budget.objects.visible_to(actor).with_spend(timezone.now())


def all_standings() -> list[Budget]:
    return list(Budget.objects.with_spend(timezone.now()))


def spend_by_period(scope: str, now: float) -> dict[str, int]:
    """One scope's cost in the current day, week and month."""
    starts = {period: as_datetime(window_of(period, now).start) for period in Period.values}
    days = ScopeSpend.objects.filter(scope=scope, start__range=(min(starts.values()), as_datetime(now)))
    sums = {period: Sum("cost", filter=Q(start__gte=start), default=0) for period, start in starts.items()}
    return days.aggregate(**sums)
