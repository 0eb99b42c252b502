"""Every write to a budget. Amounts are GPU-hours, and errors are as in `accounts.services`."""

import unicodedata
from collections.abc import Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import Exists, OuterRef, QuerySet, Value
from django.db.models.functions import Replace
from django.utils import timezone

from accounts import audit, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Names
from accounts.services import bounds
from accounts.services.base import locked_as
from budgets import defaults, tags
from budgets.ledger.scopes import NAMED_AFTER
from budgets.limits_from_above import (
    allowed_by,
    bound_on,
    note_bound,
    require_no_bound_grant,
    require_within_bounds,
)
from budgets.models import Budget, Period, ScopeKind
from budgets.money import gpu_hours, nano
from budgets.periods import as_datetime
from budgets.scope_names import find_scope
from llmflow.core import config
from llmflow.core.config.schema import Cost

__all__ = [
    "allowed_by",
    "bound_on",
    "create_budgets",
    "follow_rename",
    "increase_budget",
    "remove_budget",
    "set_budget",
]

# A limit and its increase together must fit a 64-bit count of nano-GPU-hours.
MAX_GPU_HOURS = 10**9
LONGEST_INCREASE = timedelta(days=366)
MAX_LABEL_LENGTH = 64
# Each request looks through the budgets of its scopes.
MAX_BUDGETS_ON_SCOPE = 100


def set_budget(
    actor: Actor,
    *,
    kind: str,
    name: str,
    model: str = "",
    label: str = "",
    period: str,
    max_cost: Decimal | int,
    soft_limit: Decimal | int | None = None,
    starts_at: datetime | None = None,
    ends_at: datetime | None = None,
    org: str | None = None,
) -> Budget:
    """Creates or replaces a budget, keeping any increase. A soft limit of 0 means none.

    A grant without `starts_at` keeps its start, or starts now. `org` is as in `budgets.tags.assign`.
    """
    with locked_as(actor) as actor:
        draft = _draft(actor, kind, name, model, label)
        budget = _stored(draft).first() or draft
        before, old_end = _describe(budget) if budget.pk else None, budget.ends_at
        if budget.model and budget.model not in _prices():
            raise ValidationError({"model": "There is no such model."})
        _check_label(budget, period)
        _set_period(budget, period, starts_at, ends_at)
        _set_amounts(budget, max_cost, soft_limit)
        if old_end and budget.increase_expires_at == old_end:
            budget.increase_expires_at = budget.ends_at or old_end
        require_within_bounds(actor, budget)
        note_bound(actor, budget)
        tags.assign(budget, org)
        budget.default = None
        budget.save()
        if budget.team and budget.kind == ScopeKind.MEMBERS:
            if old_end and budget.ends_at:
                budget.copies.filter(increase_expires_at=old_end).update(increase_expires_at=budget.ends_at)
            budget.copies.update(**defaults.terms_of(budget))
            defaults.hand_out(budget.team)
        _publish(actor, "budget.set", budget, before, _describe(budget))
        return budget


def create_budgets(actor: Actor, drafts: Sequence[Budget]) -> None:
    """Call it under the lock, with new budgets on anything but tags. It takes a few queries in all."""
    scopes, prices = {draft.scope for draft in drafts}, _prices()
    grants = set(Budget.objects.filter(scope__in=scopes, period=Period.ONCE).values_list("scope", flat=True))
    for draft in drafts:
        rights.require(rights.may_set_budget(actor, draft.kind, draft.team), f"set this {draft.kind} budget")
        if draft.is_grant and draft.scope in grants:
            message = f"The budget of {draft} would add to a grant that its scope has. Remove that first."
            raise ValidationError({"label": message})
        _set_period(draft, draft.period, draft.starts_at, draft.ends_at)
        if draft.max_cost:
            _refuse_unspendable(draft, "max_cost", prices)
        note_bound(actor, draft)
        announce(Change("budget", draft.scope))
    Budget.objects.bulk_create(drafts)
    events = (
        audit.Event("budget.set", each, each.team or each.org, after=_describe(each)) for each in drafts
    )
    audit.record_all(actor, events)
    for draft in drafts:
        if draft.team and draft.kind == ScopeKind.MEMBERS:
            defaults.hand_out(draft.team)


def increase_budget(
    actor: Actor,
    *,
    kind: str,
    name: str,
    model: str = "",
    label: str = "",
    amount: Decimal | int,
    expires_at: datetime | None = None,
) -> Budget:
    """Replaces any earlier increase, so that a repeated call adds nothing and 0 takes it back.

    Without `expires_at` it ends with the current period, or with the grant.
    """
    with locked_as(actor) as actor:
        budget, now = _existing(actor, kind, name, model, label), timezone.now()
        if budget.kind == ScopeKind.MEMBERS:
            raise ValidationError({"kind": "Raise one person's budget, or set a higher default."})
        if expires_at and not timedelta(0) < expires_at - now <= LONGEST_INCREASE:
            raise ValidationError({"expires_at": "It must be in the future, and within a year."})
        before, end = _describe(budget), as_datetime(budget.window_at(now.timestamp()).end)
        budget.increase = _amount(amount, "amount")
        if budget.increase:
            if end <= now:
                raise ValidationError({"amount": "This grant has ended. Give it a later ends_at first."})
            if bound := bound_on(actor, budget):
                raise bound.refusal("amount", allowed_by(bound))
            if budget.is_grant:
                require_no_bound_grant(actor, budget, "amount")
            _refuse_unspendable(budget, "amount", _prices())
        budget.increase_expires_at = (expires_at or end) if budget.increase else None
        budget.save()
        _publish(actor, "budget.increased", budget, before, _describe(budget))
        return budget


def remove_budget(actor: Actor, *, kind: str, name: str, model: str = "", label: str = "") -> None:
    """A person whose own budget is removed comes under their team's default again."""
    with locked_as(actor) as actor:
        budget = _existing(actor, kind, name, model, label)
        if budget.default_id:
            message = "This is the team's default. Set another budget for this person, or remove the default."
            raise ValidationError({"name": message})
        # The default's bound does not stand in the way, since the default itself then applies.
        if bound := bounds.above(actor, budget, "limit"):
            raise bound.refusal("name", allowed_by(bound))
        budget.delete()
        _hand_out_defaults(budget)
        _publish(actor, "budget.removed", budget, _describe(budget), None)


def follow_rename(actor: Actor, kind: str, old: str, new: str) -> None:
    """Call it after the rename, in its transaction. A budget keeps its ID, and so its counts and alerts."""
    if kind == "model":
        # Its model had left the file, so it did not act, and an admin has set the one that does.
        successor = Budget.objects.filter(model=new, scope=OuterRef("scope"), label=OuterRef("label"))
        for replaced in Budget.objects.filter(Exists(successor), model=old):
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


def _refuse_unspendable(budget: Budget, field: str, prices: dict[str, Cost]) -> None:
    listed = [budget.model] if budget.model else (budget.team and budget.team.allowed_models) or prices
    if (covered := [name for name in listed if name in prices]) and all(
        prices[name].is_free for name in covered
    ):
        message = (
            f"This budget could never run out, since every model that it covers is free ({covered[0]} has "
            "prices of 0 in the configuration). Have a price set, or use 0 to bar the scope."
        )
        raise ValidationError({field: message})


def _existing(actor: Actor, kind: str, name: str, model: str, label: str) -> Budget:
    """Raises `Budget.DoesNotExist`."""
    draft = _draft(actor, kind, name, model, label)
    _hand_out_defaults(draft)
    return _stored(draft).get()


def _hand_out_defaults(budget: Budget) -> None:
    if budget.team and budget.kind == ScopeKind.USER:
        defaults.hand_out(budget.team, [budget.scope.partition("/")[2]])


def _draft(actor: Actor, kind: str, name: str, model: str, label: str) -> Budget:
    draft = find_scope(actor, kind, name)
    draft.model = Names.load().current("model", config.current().model_names.get(model, model))
    draft.label = unicodedata.normalize("NFC", label.strip())
    return draft


def _stored(draft: Budget) -> QuerySet[Budget]:
    return Budget.objects.filter(scope=draft.scope, model=draft.model, label=draft.label)


def _check_label(budget: Budget, period: str) -> None:
    label = budget.label
    if len(label) > MAX_LABEL_LENGTH or not label.isprintable():
        raise ValidationError({"label": f"Use one line of up to {MAX_LABEL_LENGTH} characters."})
    if period == Period.ONCE and not label:
        raise ValidationError({"label": "A grant needs its funding code as its label."})
    if not budget.pk and Budget.objects.filter(scope=budget.scope).count() >= MAX_BUDGETS_ON_SCOPE:
        message = f"A scope has {MAX_BUDGETS_ON_SCOPE} budgets at most. Remove grants that have ended."
        raise ValidationError({"label": message})
    for other in Budget.objects.beside(budget).exclude(model=budget.model, label=label):
        if other.label != label and other.label.casefold() == label.casefold():
            raise ValidationError({"label": f'There is "{other.label}" already. Spell it that way.'})
        # A grant's spend is found by its scope and its code.
        if other.label == label and other.is_grant and period == Period.ONCE:
            raise ValidationError({"label": f"This funding code is taken by the grant of {other}."})


def _set_period(budget: Budget, period: str, starts_at: datetime | None, ends_at: datetime | None) -> None:
    if period not in Period.values:
        raise ValidationError({"period": f"Use one of {', '.join(Period.values)}."})
    if period == Period.ONCE:
        if not ends_at:
            raise ValidationError({"ends_at": "A grant needs an end."})
        starts_at = (starts_at or budget.starts_at or timezone.now()).replace(microsecond=0)
        if (ends_at := ends_at.replace(microsecond=0)) <= starts_at:
            raise ValidationError({"ends_at": "It must come after the grant's start."})
    elif starts_at or ends_at:
        field = "ends_at" if ends_at else "starts_at"
        raise ValidationError({field: 'Only a grant has dates. Its period is "once".'})
    budget.period, budget.starts_at, budget.ends_at = period, starts_at, ends_at


def _set_amounts(budget: Budget, max_cost: Decimal | int, soft_limit: Decimal | int | None) -> None:
    limit, soft = _amount(max_cost, "max_cost"), _amount(soft_limit or 0, "soft_limit")
    if soft > limit:
        raise ValidationError({"soft_limit": "It may not be above max_cost."})
    if limit:
        _refuse_unspendable(budget, "max_cost", _prices())
    budget.max_cost, budget.soft_limit = limit, soft or None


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
        **({"starts_at": budget.starts_at, "ends_at": budget.ends_at} if budget.is_grant else {}),
        **({"org": budget.org.name} if budget.org and budget.kind == ScopeKind.TAG else {}),
    }
