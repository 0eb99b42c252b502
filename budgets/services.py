"""Every write to a budget. Amounts are GPU-hours, and errors are as in `accounts.services`."""

from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, TypeVar

from django.core.exceptions import ValidationError
from django.db import models
from django.db.models import Q, Value
from django.db.models.functions import Replace
from django.utils import timezone

from accounts import audit, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Key, Names, Organisation, Team, User
from accounts.models.people import UserQuerySet
from accounts.services import bounds
from accounts.services.base import locked_as
from budgets.ledger.scopes import NAMED_AFTER
from budgets.models import Budget, Period, ScopeKind
from budgets.money import gpu_hours, nano
from llmflow.core import config
from llmflow.core.config.schema import Cost
from llmflow.core.config.values import name_problem

M = TypeVar("M", bound=models.Model)

# A limit and its increase together must fit a 64-bit count of nano-GPU-hours.
MAX_GPU_HOURS = 10**9
LONGEST_INCREASE = timedelta(days=366)


def set_budget(
    actor: Actor,
    *,
    kind: str,
    name: str,
    model: str = "",
    period: str,
    max_cost: Decimal | int,
    soft_limit: Decimal | int | None = None,
) -> Budget:
    """Creates or replaces a budget, keeping any increase. A soft limit of 0 means none."""
    with locked_as(actor) as actor:
        draft = _draft(actor, kind, name, model)
        if draft.model and draft.model not in _prices():
            raise ValidationError({"model": "There is no such model."})
        if period not in Period.values:
            raise ValidationError({"period": f"Use one of {', '.join(Period.values)}."})
        limit, soft = _amount(max_cost, "max_cost"), _amount(soft_limit or 0, "soft_limit")
        if soft > limit:
            raise ValidationError({"soft_limit": "It may not be above max_cost."})
        if limit:
            _refuse_unspendable(draft, "max_cost")
        terms: dict[str, Any] = {"period": period, "max_cost": limit, "soft_limit": soft or None}
        owners = {field: getattr(draft, field) for field in ("kind", "org", "team", "user", "key")}
        budget, created = Budget.objects.get_or_create(
            scope=draft.scope, model=draft.model, defaults=owners | terms
        )
        bound = bounds.above(actor, budget, "limit")
        if bound and (period != bound.value["period"] or limit > bound.value["max_cost"]):
            raise bound.refusal("max_cost", allowed_by(bound))
        bounds.note(actor, budget, "limit", {"period": period, "max_cost": limit})
        before = None if created else _describe(budget)
        budget.period, budget.max_cost, budget.soft_limit = terms.values()
        budget.save()
        _publish(actor, "budget.set", budget, before, _describe(budget))
        return budget


def increase_budget(
    actor: Actor, *, kind: str, name: str, model: str = "", amount: Decimal | int, expires_at: datetime
) -> Budget:
    """Replaces any earlier increase, so that a repeated call adds nothing and 0 takes it back."""
    with locked_as(actor) as actor:
        budget = _existing(actor, kind, name, model)
        if not timedelta(0) < expires_at - timezone.now() <= LONGEST_INCREASE:
            raise ValidationError({"expires_at": "It must be in the future, and within a year."})
        before = _describe(budget)
        budget.increase = _amount(amount, "amount")
        if budget.increase:
            _refuse_if_bound(actor, budget, "amount")
            _refuse_unspendable(budget, "amount")
        budget.increase_expires_at = expires_at if budget.increase else None
        budget.save()
        _publish(actor, "budget.increased", budget, before, _describe(budget))
        return budget


def remove_budget(actor: Actor, *, kind: str, name: str, model: str = "") -> None:
    with locked_as(actor) as actor:
        budget = _existing(actor, kind, name, model)
        _refuse_if_bound(actor, budget, "name")
        budget.delete()
        _publish(actor, "budget.removed", budget, _describe(budget), None)


def allowed_by(bound: bounds.Bound) -> str:
    return f"at most {gpu_hours(bound.value['max_cost']).normalize():f} GPU-hours a {bound.value['period']}"


def follow_rename(actor: Actor, kind: str, old: str, new: str) -> None:
    """Call it after the rename, in its transaction. A budget keeps its ID, and so its counts and alerts."""
    if kind == "model":
        # Its model had left the file, so it did not act, and an admin has set the one that does.
        for replaced in Budget.objects.filter(
            model=old, scope__in=Budget.objects.filter(model=new).values("scope")
        ):
            replaced.delete()
            _publish(actor, "budget.removed", replaced, _describe(replaced), None)
        Budget.objects.filter(model=old).update(model=new)
    elif scope_kinds := [scope_kind for scope_kind, account in NAMED_AFTER.items() if account == kind]:
        renamed = Budget.objects.filter(kind__in=scope_kinds, **{f"{kind}__name": new})
        renamed.update(scope=Replace("scope", Value(f":{old}"), Value(f":{new}")))


def _prices() -> dict[str, Cost]:
    """By each model's current name, which this replica's file may not have yet."""
    names = Names.load()
    return {names.current("model", name): model.cost for name, model in config.current().models.items()}


def _refuse_if_bound(actor: Actor, budget: Budget, field: str) -> None:
    if bound := bounds.above(actor, budget, "limit"):
        raise bound.refusal(field, allowed_by(bound))


def _refuse_unspendable(budget: Budget, field: str) -> None:
    prices = _prices()
    listed = [budget.model] if budget.model else (budget.team and budget.team.allowed_models) or prices
    if (covered := [name for name in listed if name in prices]) and all(
        prices[name].is_free for name in covered
    ):
        message = (
            f"This budget could never run out, since every model that it covers is free ({covered[0]} has "
            "prices of 0 in the configuration). Have a price set, or use 0 to bar the scope."
        )
        raise ValidationError({field: message})


def _existing(actor: Actor, kind: str, name: str, model: str) -> Budget:
    """Raises `Budget.DoesNotExist`."""
    draft = _draft(actor, kind, name, model)
    return Budget.objects.get(scope=draft.scope, model=draft.model)


def _draft(actor: Actor, kind: str, name: str, model: str) -> Budget:
    """An unsaved budget on what the names stand for, if the actor may set one there."""
    model = Names.load().current("model", config.current().model_names.get(model, model))
    draft = Budget(kind=kind, scope=f"{kind}:{name}", model=model)
    _find_owners(draft, name)
    # The right is checked first, so that the answer does not tell an outsider which names exist.
    rights.require(rights.may_set_budget(actor, draft.kind, draft.team), f"set this {kind} budget")
    team, _, part = name.partition("/")
    if kind != ScopeKind.TAG:
        _found(draft.org or draft.team, kind)
    if draft.team and kind == ScopeKind.PROJECT:
        _found(draft.team.projects.filter(name=part).first(), kind)
    if draft.team and kind == ScopeKind.USER:
        draft.user = _found(_people_for(actor, draft.team).named(part).first(), kind)
        draft.scope = f"user:{team}/{draft.user.pk}"
    return draft


def _people_for(actor: Actor, team: Team) -> UserQuerySet:
    """The people whom the actor may see, and former members who still have keys or a budget in the team."""
    tied = Q(pk__in=team.keys.values("owner")) | Q(pk__in=team.budgets.values("user"))
    return User.objects.filter(tied | Q(pk__in=User.objects.visible_to(actor).values("pk")))


def _find_owners(draft: Budget, name: str) -> None:
    team, _, part = name.partition("/")
    match draft.kind:
        case ScopeKind.ORG:
            draft.org = Organisation.objects.filter(name=name).first()
        case ScopeKind.TEAM:
            draft.team = Team.objects.filter(name=name).first()
        case ScopeKind.PROJECT | ScopeKind.USER:
            if not part:
                raise ValidationError({"name": f"Write it as team/{draft.kind}."})
            draft.team = Team.objects.filter(name=team).first()
        case ScopeKind.KEY:
            draft.key = Key.objects.filter(pk=name).first()
            draft.team = draft.key.team if draft.key else None
        case ScopeKind.TAG:
            if problem := name_problem(name):
                raise ValidationError({"name": f"Use {problem}."})
        case _:
            raise ValidationError({"kind": f"Use one of {', '.join(ScopeKind.values)}."})


def _found(target: M | None, kind: str) -> M:
    if target is None:
        raise ValidationError({"name": f"There is no such {kind}."})
    return target


def _amount(hours: Decimal | int, field: str) -> int:
    if not Decimal(hours).is_finite() or not 0 <= hours <= MAX_GPU_HOURS:
        raise ValidationError({field: f"Give GPU-hours from 0 to {MAX_GPU_HOURS}."})
    return nano(hours)


def _publish(
    actor: Actor, action: str, budget: Budget, before: dict[str, Any] | None, after: dict[str, Any] | None
) -> None:
    audit.record(actor, action, budget, within=budget.team or budget.org, before=before, after=after)
    announce(Change("budget", budget.scope))


def _describe(budget: Budget) -> dict[str, Any]:
    amounts = {name: getattr(budget, name) for name in ("max_cost", "soft_limit", "increase")}
    return {
        # By this, a refresh finds what has changed.
        "scope": budget.scope,
        "period": budget.period,
        **{name: cost and f"{gpu_hours(cost).normalize():f}" for name, cost in amounts.items()},
        "increase_expires_at": budget.increase_expires_at,
    }
