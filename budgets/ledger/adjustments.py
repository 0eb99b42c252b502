"""Stores adjustments, and counts them in their scopes' spend."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date
from functools import cache
from typing import Any

from django.db import transaction
from django.db.models import F, Sum

from accounts.changes import Change, announce
from accounts.models import Names
from budgets.ledger.scopes import scopes_of, spellings_of
from budgets.ledger.store import SCOPE_DAY, add_to
from budgets.models import Adjustment, Budget, Period, ScopeSpend


@transaction.atomic
def store_adjustments(adjustments: Sequence[Adjustment]) -> None:
    """Audit them in the same transaction, as `adjustment.*`. A replica that missed the news looks there."""
    Adjustment.objects.bulk_create(adjustments, batch_size=500)
    names = Names.load()
    grants = Budget.objects.filter(period=Period.ONCE).values_list("scope", "label")
    codes: dict[str, set[str]] = defaultdict(set)
    for scope, label in grants:
        for spelling in spellings_of(scope, names):
            codes[spelling].add(label)

    @cache
    def most_charged(scope: str, day: date, model: str) -> str:
        days = ScopeSpend.objects.filter(scope__in=spellings_of(scope, names), day=day).exclude(grant="")
        days = days.filter(model__in=names.every("model", model)) if model else days
        ranked = days.values_list("grant").annotate(used=Sum(F("cost") - F("adjusted"))).order_by("-used")
        return next((grant for grant, _ in ranked), "")

    totals: dict[tuple[Any, ...], int] = defaultdict(int)
    for each in adjustments:
        for scope in scopes_of(each):
            # Usage under one funding code was also charged to the grants of the other scopes that have any.
            grant = each.grant if scope in codes else ""
            if grant and grant not in codes[scope]:
                grant = most_charged(scope, each.day, each.model)
            totals[each.day.isoformat(), scope, each.model, grant] += each.cost
    add_to(ScopeSpend, SCOPE_DAY, ("cost", "adjusted"), {row: (cost, cost) for row, cost in totals.items()})
    announce(Change("budget", None))
