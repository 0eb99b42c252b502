"""The largest rows of usage, for a page that has no room for them all."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from accounts.models import User
from budgets.reports.sources import Selection
from budgets.reports.sums import COLUMNS, rank_usage


class RankedRow(NamedTuple):
    # For each group, its value as the ledger stores it, and as people read it.
    values: dict[str, Any]
    names: dict[str, str]
    amount: int


def largest(usage: Selection, groups: Sequence[str], measure: str, most: int) -> list[RankedRow]:
    totals = rank_usage(usage, groups, measure, most)
    rows = names = [dict(zip(groups, values, strict=True)) for values in totals]
    if "user" in groups:
        people = dict(User.objects.filter(pk__in={row["user"] for row in rows}).values_list("pk", "name"))
        names = [row | {"user": people.get(row["user"], "")} for row in names]
    if "day" in groups:
        names = [row | {"day": f"{row['day']:%Y-%m-%d}"} for row in names]
    return list(map(RankedRow, rows, names, (amount for (amount,) in totals.values())))


def around(usage: Selection, rows: Iterable[RankedRow]) -> Selection:
    """Narrows usage to about these rows. The database cannot pick out one tag, and a month is no column."""
    lookups = defaultdict(set)
    for row in rows:
        for group in row.values.keys() - {"tag", "day", "month"}:
            lookups[f"{COLUMNS.get(group, group)}__in"].add(row.values[group])
    return usage.narrowed(lookups)
