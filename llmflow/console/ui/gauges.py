"""The bar that shows a budget: what is spent, what is held, and when it will run out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from asgiref.sync import async_to_sync
from django.db.models import BigIntegerField, Case, F, FloatField, When
from django.db.models.functions import Cast
from django.utils import timezone

from accounts import rights
from accounts.actor import Actor
from accounts.models import Key, Organisation, Project, Team
from budgets.models import Budget, ScopeKind
from budgets.models.budgets import BudgetQuerySet
from budgets.reports.scope_spend import spending_rates
from llmflow.console import lookups
from llmflow.console.ui.links import has_ended, url
from proxy import runtime
from proxy.errors import ApiError
from proxy.limits.caps import Balance, Cap


@dataclass(frozen=True)
class BudgetGauge:
    budget: Budget
    spent: int
    held: int
    # Nano-GPU-hours a second.
    rate: float
    may_change: bool = False

    @property
    def limit(self) -> int:
        return self.budget.effective_limit

    @property
    def is_raised(self) -> bool:
        return self.limit > self.budget.max_cost

    @property
    def is_exhausted(self) -> bool:
        return self.spent >= self.limit

    @property
    def runs_out_at(self) -> datetime | None:
        """None if the budget lasts until it resets. It may run out at the moment that an increase ends."""
        budget = self.budget
        seconds = self._seconds_until(budget.max_cost)
        if self.is_raised and budget.increase_expires_at:
            raised_for = (budget.increase_expires_at - budget.as_of).total_seconds()
            seconds = max(seconds, min(raised_for, self._seconds_until(self.limit)))
        left = (budget.resets_at - budget.as_of).total_seconds()
        return budget.as_of + timedelta(seconds=seconds) if seconds < left else None

    @property
    def tone(self) -> str:
        if self.is_exhausted:
            return "bad"
        past_soft_limit = self.budget.soft_limit and self.spent >= self.budget.soft_limit
        return "warn" if past_soft_limit or self.runs_out_at else "good"

    def _seconds_until(self, limit: int) -> float:
        if self.spent >= limit:
            return 0
        return (limit - self.spent) / self.rate if self.rate else float("inf")


def in_service(budgets: BudgetQuerySet) -> BudgetQuerySet:
    """Leaves out the budgets of a disabled organisation, team or person, and of a revoked key."""
    return budgets.filter(
        org__disabled_at=None, team__disabled_at=None, user__disabled_at=None, key__revoked_at=None
    )


def fullest_first(budgets: BudgetQuerySet) -> BudgetQuerySet:
    raised = When(increase_expires_at__gt=timezone.now(), then=F("max_cost") + F("increase"))
    limit = Case(raised, default=F("max_cost"), output_field=BigIntegerField())
    # Adding 1 to both avoids dividing by zero, and ranks a limit of zero as full.
    used = (Cast("spent", FloatField()) + 1) / (Cast(limit, FloatField()) + 1)
    return budgets.order_by(used.desc(), "pk")


def gauges_of(actor: Actor, with_spend: Iterable[Budget]) -> list[BudgetGauge]:
    """One query, however many budgets there are."""
    budgets = list(with_spend)
    rates = spending_rates(budgets, timezone.now())
    balances = async_to_sync(_balances)([Cap.of(budget, budget.as_of.timestamp()) for budget in budgets])
    return [
        # The live count includes records that have not reached the database yet.
        BudgetGauge(
            budget,
            max(budget.spent, spent),
            held,
            rate,
            rights.may_set_budget(actor, budget.kind, budget.team),
        )
        for budget, rate, (spent, held) in zip(budgets, rates, balances, strict=True)
    ]


async def _balances(caps: Sequence[Cap]) -> list[Balance]:
    """While Redis is down, gauges show the database's spend alone, and the overview gives the cause."""
    try:
        return await runtime.gateway().counters.balances(caps)
    except ApiError:
        return [Balance(0, 0)] * len(caps)


def budget_panel(actor: Actor, holder: Organisation | Team | Project | Key) -> dict[str, Any]:
    """The budgets on one entity, as context for the template console/parts/budgets.html."""
    kind = ScopeKind.PROJECT if isinstance(holder, Project) else ScopeKind(holder.kind)
    team = holder.team if isinstance(holder, Project | Key) else holder if isinstance(holder, Team) else None
    may_set = not has_ended(holder) and rights.may_set_budget(actor, kind, team)
    own = lookups.budgets(actor).filter(scope=f"{kind}:{holder}").order_by("model")
    return {
        "gauges": gauges_of(actor, own),
        "set_budget": may_set and url("new-budget", kind=kind, name=holder),
    }
