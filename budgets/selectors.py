"""The budgets, each with its spend as far as the database knows."""

from django.utils import timezone

from accounts.actor import Actor
from budgets.models import Budget
from budgets.models.budgets import BudgetQuerySet
from budgets.reports.scope_spend import with_spend


def budgets_with_spend(actor: Actor) -> BudgetQuerySet:
    """The actor's budgets with `spent`, `effective_limit` and `resets_at`, in one query."""
    return with_spend(Budget.objects.visible_to(actor), timezone.now())


def all_budgets_with_spend() -> list[Budget]:
    return list(with_spend(Budget.objects.all(), timezone.now()))
