"""How mail and the console write a budget's name, its amounts and its times."""

from datetime import datetime

from budgets.models import Budget, ScopeKind
from budgets.money import gpu_hours
from budgets.reports.amounts import as_money, cents_of
from llmflow.core import config


def holder_of(budget: Budget) -> str:
    """Whose budget it is, told apart from any other. Fetch `key__owner`, `team` and `user` with it."""
    if key := budget.key:
        owner = f" of {key.owner}" if key.owner else ""
        return f"key {key.name or key.id}{owner} in {budget.team}"
    if budget.user:
        return f"{budget.user} in {budget.team}"
    if budget.kind == ScopeKind.MEMBERS:
        return f"each member of {budget.team}"
    return f"{budget.get_kind_display().lower()} {budget.name}"


def title_of(budget: Budget) -> str:
    """Such as "the monthly budget of team nlp on chat", or "the grant ERC-17 of team nlp"."""
    what = {"day": "daily budget", "week": "weekly budget", "month": "monthly budget"}.get(budget.period)
    words = [
        "the",
        what or "grant",
        budget.label,
        "of",
        holder_of(budget),
        budget.model and f"on {budget.model}",
    ]
    return " ".join(filter(None, words))


def in_money(cost: int) -> str:
    """At today's price. Empty where there is none."""
    billing = config.current().billing
    money = as_money(cents_of(cost, billing.price, billing.currency), billing.currency)
    return f"{money:,f} {billing.currency}" if billing.price else ""


def in_hours(cost: int) -> str:
    """Every digit, with the amount of money if there is a price."""
    hours, money = gpu_hours(cost).normalize(), in_money(cost)
    return f"{hours:,f} GPU-hour{'' if hours == 1 else 's'}" + (f" ({money})" if money else "")


def local_time(moment: datetime) -> str:
    """In the zone in which budgets' days begin."""
    local = moment.astimezone(config.current().billing.time_zone)
    return f"{local.day} {local:%b %Y, %H:%M %Z}"
