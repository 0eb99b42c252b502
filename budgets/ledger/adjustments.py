"""Stores adjustments, and counts them in their scopes' spend and grants."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any

from django.db import transaction
from django.db.models import F

from accounts.changes import Change, announce
from accounts.models import Names
from budgets.ledger.scopes import scopes_of, spellings_of
from budgets.ledger.store import SCOPE_DAY, add_to
from budgets.models import Adjustment, Budget, Period, ScopeSpend
from budgets.money import shared_out


@transaction.atomic
def store_adjustments(adjustments: Sequence[Adjustment]) -> None:
    """Audit them in the same transaction, as `adjustment.*`. A replica that missed the news looks there."""
    Adjustment.objects.bulk_create(adjustments, batch_size=500)
    grants, totals = _Grants(adjustments), Counter[tuple[Any, ...]]()
    for row in adjustments:
        for scope, costs in grants.costs_of(row):
            for code, cost in costs.items():
                totals[row.day.isoformat(), scope, row.model, code, row.grant] += cost
    add_to(ScopeSpend, SCOPE_DAY, ("cost", "adjusted"), {row: (cost, cost) for row, cost in totals.items()})
    announce(Change("budget", None))


class _Grants:
    """An adjustment has one funding code, as a record does, but counts in a grant of each scope with any."""

    def __init__(self, adjustments: Sequence[Adjustment]) -> None:
        self._by_scope: dict[str, list[Budget]] = defaultdict(list)
        for grant in Budget.objects.filter(period=Period.ONCE).order_by("ends_at", "pk"):
            self._by_scope[grant.scope].append(grant)
        # What requests were charged to each of a scope's grants, by scope, day, model and reported code.
        self._charged: dict[tuple[str, date, str, str], Counter[str]] = defaultdict(Counter)
        names, funded = Names.load(), [row for row in adjustments if row.grant]
        scopes = {scope for row in funded for scope in scopes_of(row)}
        meant = {spelling: scope for scope in scopes for spelling in spellings_of(scope, names)}
        days = ScopeSpend.objects.filter(
            day__in={row.day for row in funded},
            reported_grant__in={row.grant for row in funded},
            cost__gt=F("adjusted"),
        )
        for day in days.iterator():
            if day.scope in meant:
                for model in ("", names.current("model", day.model)):
                    charged = self._charged[meant[day.scope], day.day, model, day.reported_grant]
                    charged[day.grant] += day.cost - day.adjusted

    def costs_of(self, row: Adjustment) -> Iterator[tuple[str, dict[str, int]]]:
        """Each of its scopes, with its cost by that scope's own funding codes."""
        is_above_its_grant = False
        for scope in scopes_of(row):
            grants = self._by_scope[scope]
            has_its_grant = any(grant.label == row.grant for grant in grants)
            charged = self._charged[scope, row.day, row.model, row.grant]
            if charged and (row.repriced_from or not has_its_grant):
                yield scope, shared_out(row.cost, charged)
            elif is_above_its_grant and not has_its_grant:
                in_force = (grant.label for grant in grants if grant.covers(row.model, row.day))
                yield scope, {next(in_force, ""): row.cost}
            else:
                yield scope, {row.grant if has_its_grant else "": row.cost}
            is_above_its_grant |= has_its_grant
