"""The largest rows of usage over whole UTC days.

A spend report has every row, in the order of their names. A page needs the first few by size, so here the
database ranks them, in a fixed number of queries.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from operator import add
from typing import Any, NamedTuple

from django.db.models import Q, Sum

from accounts.actor import Actor
from accounts.models import User
from budgets.models import Span
from budgets.reports.ranges import Range
from budgets.reports.sources import rollups_for

# Where a group's column in the rollups has another name.
COLUMNS = {"tag": "tags", "user": "user_id", "day": "start"}


class Row(NamedTuple):
    # By group, and by measure.
    names: dict[str, str]
    amounts: dict[str, int]


def largest(
    actor: Actor,
    period: Range,
    groups: Sequence[str],
    measures: Sequence[str],
    where: Mapping[str, Any],
    most: int,
) -> list[Row]:
    """Ranked by the first measure."""
    totals: dict[tuple[Any, ...], list[int]] = {}
    for row in _sums(actor, period, groups, measures, where, most):
        amounts = list(map(int, row[len(groups) :]))
        # A request counts under each of its tags.
        choices = (
            value.split(",") if group == "tag" else [value] for group, value in zip(groups, row, strict=False)
        )
        for values in product(*choices):
            totals[values] = list(map(add, totals[values], amounts)) if values in totals else amounts
    ranked = sorted(totals, key=lambda values: (-totals[values][0], values))[:most]
    sums = [dict(zip(measures, totals[values], strict=True)) for values in ranked]
    return list(map(Row, _named(groups, ranked), sums))


def _sums(
    actor: Actor,
    period: Range,
    groups: Sequence[str],
    measures: Sequence[str],
    where: Mapping[str, Any],
    most: int,
) -> Iterator[tuple[Any, ...]]:
    columns = [COLUMNS.get(group, group) for group in groups]
    tables = rollups_for(actor, {*columns, *where} - {"start"})
    # Rows that are still to be added to each other cannot be cut off.
    cut = most if len(tables) == 1 and "tag" not in groups else None
    sums = {f"sum_{name}": Sum(name) for name in measures}
    for rollups in tables:
        rows = rollups.filter(_covering(period, by_day="day" in groups), requests__gt=0, **where)
        yield from rows.values_list(*columns).annotate(**sums).order_by(f"-sum_{measures[0]}", *columns)[:cut]


def _covering(period: Range, *, by_day: bool) -> Q:
    """A whole month is far fewer rows than its days."""

    def rollups(span: Span, part: Range) -> Q:
        return Q(span=span, start__gte=part.start, start__lt=part.end)

    if by_day or not (months := period.whole(Span.MONTH)):
        return rollups(Span.DAY, period)
    before, after = Range(period.start, months.start), Range(months.end, period.end)
    return rollups(Span.DAY, before) | rollups(Span.MONTH, months) | rollups(Span.DAY, after)


def _named(groups: Sequence[str], ranked: Sequence[tuple[Any, ...]]) -> list[dict[str, str]]:
    rows = [dict(zip(groups, values, strict=True)) for values in ranked]
    if "user" in groups:
        people = dict(User.objects.filter(pk__in={row["user"] for row in rows}).values_list("pk", "name"))
        rows = [row | {"user": people.get(row["user"], "")} for row in rows]
    if "day" in groups:
        rows = [row | {"day": f"{row['day']:%Y-%m-%d}"} for row in rows]
    return rows
