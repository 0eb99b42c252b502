"""The largest rows of usage, for a page that has no room for them all."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from accounts.actor import Actor
from accounts.models import User
from budgets.reports.ranges import Period
from budgets.reports.sums import sum_usage


class RankedRow(NamedTuple):
    # For each group, its value as the ledger stores it, and as people read it.
    values: dict[str, Any]
    names: dict[str, str]
    # For each measure, its sum.
    amounts: dict[str, int]


def largest(
    actor: Actor,
    period: Period,
    groups: Sequence[str],
    measures: Sequence[str],
    where: Mapping[str, Any],
    most: int,
) -> list[RankedRow]:
    """Ranked by the first measure. The period must be `Days`."""
    totals = sum_usage(actor, period, groups, measures, where, largest=most)
    rows = names = [dict(zip(groups, values, strict=True)) for values in totals]
    if "user" in groups:
        people = dict(User.objects.filter(pk__in={row["user"] for row in rows}).values_list("pk", "name"))
        names = [row | {"user": people.get(row["user"], "")} for row in names]
    if "day" in groups:
        names = [row | {"day": f"{row['day']:%Y-%m-%d}"} for row in names]
    amounts = [dict(zip(measures, sums, strict=True)) for sums in totals.values()]
    return list(map(RankedRow, rows, names, amounts))
