"""Counts what was spent at another gateway against budgets here.

An adjustment would not do. It is billed in a statement, and counts in every scope above its own.
"""

from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

from accounts import audit, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from budgets.ledger.store import SCOPE_DAY, add_to
from budgets.models import Budget, ScopeSpend
from budgets.money import gpu_hours


class CarriedSpend(NamedTuple):
    # It counts in any other budget of this one's scope that covers the day and the model.
    budget: Budget
    day: date
    model: str
    grant: str
    cost: int


def carry_spend(actor: Actor, spend: Sequence[CarriedSpend]) -> None:
    """Call it under the lock, with each scope, day, model and grant once."""
    rights.require(rights.may_adjust(actor), "carry spend over")
    rows, events = {}, []
    for budget, day, model, grant, cost in spend:
        # As `adjusted`, it reaches the counters of running gateways and stays out of the rate of spending.
        rows[day.isoformat(), budget.scope, model, grant, ""] = (cost, cost)
        after = {"scope": budget.scope, "gpu_hours": f"{gpu_hours(cost).normalize():f}"}
        events.append(
            audit.Event("budget.spend_carried_over", budget, budget.team or budget.org, after=after)
        )
        announce(Change("budget", budget.scope))
    add_to(ScopeSpend, SCOPE_DAY, ("cost", "adjusted"), rows)
    audit.record_all(actor, events)
