"""What a higher admin's budget leaves to those below them, who may tighten it and never lift it."""

from typing import Any

from accounts.actor import Actor
from accounts.services import bounds
from budgets.models import Budget, Period, ScopeKind
from budgets.money import gpu_hours
from budgets.periods import as_text


def bound_on(actor: Actor, budget: Budget) -> bounds.Bound | None:
    """The budget's own bound or, for a person's, that of the default which it stands in for."""
    if (own := bounds.above(actor, budget, "limit")) or not (budget.team and budget.kind == ScopeKind.USER):
        return own
    defaults = budget.team.budgets.filter(kind=ScopeKind.MEMBERS, model=budget.model, label=budget.label)
    return next((bounds.above(actor, default, "limit") for default in defaults), None)


def allowed_by(bound: bounds.Bound) -> str:
    terms = bound.value
    when = (
        f"from {terms['starts_at']} to {terms['ends_at']}" if "ends_at" in terms else f"a {terms['period']}"
    )
    return f"at most {gpu_hours(terms['max_cost']).normalize():f} GPU-hours {when}"


def require_within_bounds(actor: Actor, budget: Budget) -> None:
    """`budget` has its new terms, which are not saved yet."""
    terms = _terms(budget)
    if bound := bound_on(actor, budget):
        if not _is_within(terms, bound.value):
            raise bound.refusal("max_cost", allowed_by(bound))
    elif budget.is_grant:
        stored = Budget.objects.filter(pk=budget.pk).first()
        if not (stored and _is_within(terms, _terms(stored))):
            require_no_bound_grant(actor, budget, "label")


def require_no_bound_grant(actor: Actor, budget: Budget, field: str) -> None:
    """A scope's grants add up, so more from one of them would lift what a higher admin gave in another."""
    for grant in Budget.objects.beside(budget).filter(period=Period.ONCE).select_related("team__org"):
        if bound := bounds.above(actor, grant, "limit"):
            raise bound.refusal(field, f"{allowed_by(bound)}, in the grant {grant.label}")


def note_bound(actor: Actor, budget: Budget) -> None:
    bounds.note(actor, budget, "limit", _terms(budget))


def _terms(budget: Budget) -> dict[str, Any]:
    terms: dict[str, Any] = {"period": budget.period, "max_cost": budget.max_cost}
    if budget.starts_at and budget.ends_at:
        terms["starts_at"] = as_text(budget.starts_at.timestamp())
        terms["ends_at"] = as_text(budget.ends_at.timestamp())
    return terms


def _is_within(terms: dict[str, Any], allowed: dict[str, Any]) -> bool:
    return bool(
        terms["period"] == allowed["period"]
        and terms["max_cost"] <= allowed["max_cost"]
        and terms.get("starts_at", "") >= allowed.get("starts_at", "")
        and terms.get("ends_at", "") <= allowed.get("ends_at", "")
    )
