"""The bar that shows a budget: what is spent, what is held, and when it will run out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, NamedTuple

from asgiref.sync import async_to_sync
from django.db.models import Case, FloatField, Q, When
from django.db.models.functions import Cast
from django.utils import timezone

from accounts import rights
from accounts.actor import Actor
from accounts.models import Key, Names, Organisation, Project, Team
from budgets.fullness import NEARLY_SPENT, is_expiring, limit_in_sql, scope_in_service
from budgets.models import Budget, ScopeKind
from budgets.models.budgets import BudgetQuerySet
from budgets.reports.recent_spend import RecentSpend, recent_spend
from budgets.reports.scope_spend import spending_rates
from llmflow.console import lookups
from llmflow.console.ui.links import PageLink, has_ended, url
from llmflow.console.ui.template_filters import soon
from proxy import runtime
from proxy.errors import ApiError
from proxy.limits.caps import Balance, Cap

# The last hour says little about next week, so its rate counts only if it ends the budget within this time.
RECENT_RATE_REACH = timedelta(days=1)


class Verdict(NamedTuple):
    # "good", "warn", "bad" or, for what needs no attention, empty. It is also a CSS class.
    tone: str
    label: str
    # For the overview: what follows the holder's name in a warning. Empty if there is none.
    warning: str = ""


@dataclass(frozen=True)
class BudgetGauge:
    budget: Budget
    # None while Redis cannot be asked.
    held: int | None
    # Nano-GPU-hours a second, over the last days.
    rate: float
    recent: RecentSpend
    may_change: bool = False

    @property
    def spent(self) -> int:
        return self.budget.spent

    @property
    def limit(self) -> int:
        return self.budget.effective_limit

    @property
    def spent_and_held(self) -> int:
        return self.spent + (self.held or 0)

    @property
    def is_raised(self) -> bool:
        return self.limit > self.budget.max_cost

    @cached_property
    def runs_out_at(self) -> datetime | None:
        """None if the budget lasts until it resets or ends."""
        by_days, by_hour = (
            self._runs_out(rate) for rate in (self.rate, self.recent.cost / self.recent.seconds)
        )
        if by_hour and by_hour - self.budget.as_of < RECENT_RATE_REACH:
            return min(by_hour, by_days or by_hour)
        return by_days

    @cached_property
    def dormant(self) -> Verdict | None:
        """Why there is nothing to forecast, if that is so."""
        budget = self.budget
        if not budget.is_in_service:
            return Verdict("", "Out of service")
        if budget.resets_at <= budget.as_of:
            return Verdict("", "Ended")
        if budget.as_of < budget.period_start:
            return Verdict("", f"Starts {soon(budget.period_start)}")
        if not self.limit:
            return Verdict("", "Barred")
        return Verdict("", "Default") if budget.kind == ScopeKind.MEMBERS else None

    @cached_property
    def verdict(self) -> Verdict:
        budget, spent, limit = self.budget, self.spent, self.limit
        if self.dormant:
            return self.dormant
        if spent >= limit:
            return Verdict("bad", "Used up")
        if self.spent_and_held >= limit:
            return Verdict("warn", "The rest is held", "is refused while running requests hold what is left")
        if end := self.runs_out_at:
            return Verdict("warn", f"Runs out {soon(end)}", f"runs out {soon(end)}")
        if spent >= NEARLY_SPENT * limit:
            return Verdict("warn", "Nearly used up", f"has used {100 * spent // limit}% of the budget")
        if min(self.recent.cost, spent) >= limit - spent:
            return Verdict("warn", "Spending fast", "has just spent as much as is left")
        if budget.soft_limit and spent >= budget.soft_limit:
            return Verdict("warn", "Past soft limit", "is past the soft limit")
        if is_expiring(budget):
            return Verdict("warn", "Ends soon", f"has a grant that ends {soon(budget.resets_at)}")
        return Verdict("good", "On track")

    def _runs_out(self, rate: float) -> datetime | None:
        """It may do so at the moment that an increase ends."""
        budget = self.budget

        def seconds_until(limit: int) -> float:
            if self.spent >= limit:
                return 0
            return (limit - self.spent) / rate if rate > 0 else float("inf")

        seconds = seconds_until(budget.max_cost)
        if self.is_raised and budget.increase_expires_at:
            raised_for = (budget.increase_expires_at - budget.as_of).total_seconds()
            seconds = max(seconds, min(raised_for, seconds_until(self.limit)))
        left = (budget.resets_at - budget.as_of).total_seconds()
        return budget.as_of + timedelta(seconds=seconds) if seconds < left else None


def fullest_first(budgets: BudgetQuerySet) -> BudgetQuerySet:
    """Those that limit nobody any more come last."""
    now = timezone.now()
    # Adding 1 avoids dividing by zero.
    used = Cast("spent", FloatField()) / (Cast(limit_in_sql(now), FloatField()) + 1)
    is_live = scope_in_service(now) & (Q(ends_at=None) | Q(ends_at__gt=now))
    return budgets.order_by(Case(When(is_live, then=0), default=1), used.desc(), "pk")


def gauges_of(actor: Actor, found: Iterable[Budget]) -> list[BudgetGauge]:
    """The budgets come from `lookups.for_gauges`. The queries are the same however many there are."""
    if not (budgets := list(found)):
        return []
    now, names = timezone.now(), Names.load()
    caps = [Cap.of(budget, budget.as_of.timestamp()) for budget in budgets]
    balances = async_to_sync(_balances)(caps)
    gauges = []
    for cap, balance, rate, recent in zip(
        caps, balances, spending_rates(budgets, now, names), recent_spend(budgets, now, names), strict=True
    ):
        budget = cap.budget
        if balance:
            # The live count includes records that have not reached the database yet.
            budget.spent = max(budget.spent, balance.spent + cap.adjusted)
        may_change = rights.may_set_budget(actor, budget.kind, budget.team)
        gauges.append(BudgetGauge(budget, balance.held if balance else None, rate, recent, may_change))
    return gauges


async def _balances(caps: Sequence[Cap]) -> Sequence[Balance | None]:
    try:
        return await runtime.gateway().counters.balances(caps)
    except ApiError:
        return [None] * len(caps)


def budget_panel(actor: Actor, holder: Organisation | Team | Project | Key) -> dict[str, Any]:
    """The budgets on one entity, as context for the template console/parts/budgets.html."""
    kind = ScopeKind.PROJECT if isinstance(holder, Project) else ScopeKind(holder.kind)
    team = holder.team if isinstance(holder, Project | Key) else holder if isinstance(holder, Team) else None
    scopes = [f"{kind}:{holder}", *[f"members:{holder}"] * (kind == ScopeKind.TEAM)]
    own = list(
        lookups.budgets(actor).filter(scope__in=scopes).order_by("-kind", "model", "-ends_at", "label")
    )
    offers = []
    if not has_ended(holder) and rights.may_set_budget(actor, kind, team):
        verb = "Add" if any(budget.kind == kind for budget in own) else "Set"
        offers.append(PageLink(f"{verb} a budget", url("new-budget", kind=kind, name=holder)))
        offers.append(PageLink("Add a grant", url("new-grant", kind=kind, name=holder)))
    lacks_default = kind == ScopeKind.TEAM and not any(budget.kind == ScopeKind.MEMBERS for budget in own)
    if lacks_default and not has_ended(holder) and rights.may_set_budget(actor, ScopeKind.MEMBERS, team):
        offers.append(PageLink("Budget each member", url("new-budget", kind="members", name=holder)))
    return {"gauges": gauges_of(actor, own), "budget_offers": offers}
