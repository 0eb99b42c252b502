"""Sums usage by any grouping. Every report, ranking and chart gets its figures here."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, timedelta
from functools import reduce
from itertools import chain
from operator import add, or_
from typing import Any, TypeAlias

from django.db.models import Case, CharField, F, Q, QuerySet, Sum, Value, When
from django.db.models.functions import Cast, Substr

from accounts.actor import Actor
from accounts.models.names import KINDS, Names
from budgets.models import Adjustment, Outcome, Span, UsageRecord
from budgets.reports.adjusted import adjusted_rows
from budgets.reports.local_days import LocalDate, batches_of, conditions_for
from budgets.reports.ranges import Days, Period
from budgets.reports.sources import Part, Selection, parts_of, tables_for

# For each combination of the groups' values, the sum of each measure.
Totals = dict[tuple[Any, ...], Sequence[int]]
Rows: TypeAlias = QuerySet[Any, Any]

# The groups whose column has another name. An hour is a UTC one, and its value is its start.
COLUMNS = {"tag": "tags", "user": "user_id", "hour": "start"}
# The groups that usage has no column for. A month is a local one, as text such as 2026-10.
_COMPUTED = {"month": Substr(Cast("day", CharField()), 1, 7), "correction": Value("")}

# A rollup has a column for each of these measures. Records are counted instead.
_COUNTED = {
    "requests": ~Q(outcome=Outcome.REFUSED),
    "refused_requests": Q(outcome=Outcome.REFUSED),
    "failed_requests": Q(outcome__in=[Outcome.FAILED, Outcome.PARTIAL]),
    "estimated_requests": Q(estimated=True),
}


def sum_usage(usage: Selection, groups: Sequence[str], measures: Sequence[str]) -> Totals:
    """Sums usage with its adjustments, under its current names.

    A request counts under each of its tags. The measure `adjusted` is the adjustments' part of the cost.
    The group `day` needs a period of `Days`.
    """
    columns, tables, adjustments = _sources(usage, groups)
    spans = [Span(group) for group in groups if group in (Span.HOUR, Span.DAY)]
    parts = [Part(span, usage.period) for span in spans] or list(parts_of(usage.period))
    # Grouped as the index is ordered, the rows need no sorting. A day's two parts are added up here.
    grouped = [*columns, "start"] if spans == [Span.DAY] else columns
    used = _at_once(
        _sums((rollups if part.span else records).filter(part.condition), grouped, measures, part.sign)
        for rollups, records in tables
        for part in parts
    )
    adjusted = adjusted_rows(adjustments, usage.period, columns, measures)
    return add_up(_by_group(chain(used, adjusted), groups, measures))


def total_usage(usage: Selection, measures: Sequence[str]) -> dict[str, int]:
    sums = sum_usage(usage, [], measures).get((), [0] * len(measures))
    return dict(zip(measures, sums, strict=True))


def rank_usage(usage: Selection, groups: Sequence[str], measure: str, most: int) -> Totals:
    """The largest totals of one measure, in order. Those of refused requests alone are left out."""
    columns, tables, adjustments = _sources(usage, groups)
    days = usage.period.in_days()
    parts = [Part(Span.DAY, days)] if "day" in groups else list(parts_of(days))
    rows = _at_once(_served_sums(rollups, parts, columns, measure) for rollups, _ in tables)
    # The database cannot drop the small rows if they are still to be added to each other.
    limit = most if len(tables) == 1 and "tag" not in groups else None
    used = add_up(_by_group(rows.order_by("-total", *columns)[:limit], groups, [measure]))
    adjusted = _by_group(adjusted_rows(adjustments, days, columns, [measure]), groups, [measure])
    # A row that the database has dropped would show its adjustment without its usage.
    totals = add_up(chain(used.items(), (row for row in adjusted if len(used) != limit or row[0] in used)))
    return dict(sorted(totals.items(), key=lambda item: (-item[1][0], item[0]))[:most])


def sum_by_local_day(usage: Selection, groups: Sequence[str], measures: Sequence[str]) -> Iterator[Totals]:
    """Like `sum_usage`, a batch of days at a time, with the date before the groups' values."""
    actor, period = usage.actor, usage.period
    columns, tables, adjustments = _sources(usage, groups)
    dated = ["day", *groups]
    rows = adjusted_rows(adjustments, period, ["day", *columns], measures)
    adjusted = deque(sorted(_by_group(rows, dated, measures)))
    for batch in _usage_by_day(actor, period, tables, columns, measures):
        used = add_up(_by_group(batch, dated, measures))
        last, due = max((values[0] for values in used), default=date.min), []
        while adjusted and adjusted[0][0][0] <= last:
            due.append(adjusted.popleft())
        yield add_up(chain(used.items(), due)) if due else used
    yield add_up(adjusted)


def _usage_by_day(
    actor: Actor,
    period: Period,
    tables: Sequence[tuple[Rows, Rows]],
    columns: Sequence[str],
    measures: Sequence[str],
) -> Iterator[Iterable[Any]]:
    rollups = [table for table, _ in tables]
    if isinstance(period, Days):
        for days in batches_of(list(period.days()), rollups):
            within = Part(Span.DAY, Days(days[0].start, days[-1].end)).condition
            yield chain.from_iterable(
                _sums(table.filter(within), ["day", *columns], measures) for table in rollups
            )
        return
    offset = period.start.utcoffset() or timedelta()

    def sums(rollups: Rows, records: Rows, conditions: Mapping[Span | None, Q]) -> Rows:
        dated = {
            span: (rollups if span else records).annotate(
                date=LocalDate("start" if span else "finished_at", offset)
            )
            for span in conditions
        }
        return _at_once(
            _sums(rows.filter(conditions[span]), ["date", *columns], measures) for span, rows in dated.items()
        )

    for batch in batches_of(list(period.days()), rollups):
        conditions = conditions_for(batch, sees_little=not (actor.sees_everything or actor.readable_orgs))
        yield chain.from_iterable(sums(*pair, conditions) for pair in tables)


def add_up(rows: Iterable[tuple[tuple[Any, ...], Sequence[int]]]) -> Totals:
    """Merges the rows that have the same values."""
    totals: Totals = {}
    for values, amounts in rows:
        totals[values] = tuple(map(add, totals[values], amounts)) if values in totals else amounts
    return totals


def _sources(usage: Selection, groups: Sequence[str]) -> tuple[list[str], list[tuple[Rows, Rows]], Rows]:
    """The columns to group by, the pairs of rollups and records that have them, and the adjustments."""
    actor, where, names = usage.actor, usage.where, usage.names
    # Django groups a sum only if it is given a column, and any will do.
    columns = [COLUMNS.get(group, group) for group in groups] or ["pool"]
    needed = {*columns, *(lookup.partition("__")[0] for lookup in where)} - {"start", *_COMPUTED}
    current: dict[str, Any] = {
        f"current_{kind}": names.current_in_sql(kind) for kind in KINDS if kind in columns
    }
    in_rollups = current | {name: sql for name, sql in _COMPUTED.items() if name in columns}
    in_records = dict(in_rollups)
    if "model" in columns:
        # Without a pool, a record has a name that its client made up, which the rollups leave out.
        in_records["current_model"] = Case(When(pool="", then=Value("")), default=current["current_model"])
    condition = under_every_name(where, names)
    tables: list[tuple[Rows, Rows]] = [
        (rollups.filter(condition).annotate(**in_rollups), records.filter(condition).annotate(**in_records))
        for rollups, records in tables_for(actor, needed, names)
    ]
    adjustments = Adjustment.objects.visible_to(actor, names).filter(condition).annotate(**current)
    return [f"current_{column}" if column in KINDS else column for column in columns], tables, adjustments


def under_every_name(where: Mapping[str, Any], names: Names) -> Q:
    condition = Q()
    for lookup, value in where.items():
        column, _, test = lookup.partition("__")
        if column in KINDS:
            lookup, value = f"{column}__in", names.every(column, *(value if test == "in" else [value]))
        condition &= Q((lookup, value))
    return condition


def _at_once(queries: Iterable[Rows]) -> Rows:
    """One statement, so that the hours subtracted from a month are read at the same instant as the month."""
    first, *rest = queries
    return first.union(*rest, all=True) if rest else first


def _served_sums(rollups: Rows, parts: Sequence[Part], columns: Sequence[str], measure: str) -> Rows:
    """One row for each combination of values that has a request, whatever the number of parts."""
    sign = Case(*(When(part.condition, then=-1) for part in parts if part.sign < 0), default=1)
    rows = rollups.filter(reduce(or_, (part.condition for part in parts))).values_list(*columns)
    rows = rows.annotate(total=Sum(F(measure) * sign))
    return rows.alias(served=Sum(F("requests") * sign)).filter(served__gt=0)


def _sums(rows: Rows, columns: Sequence[str], measures: Sequence[str], sign: int = 1) -> Rows:
    def total(measure: str) -> Sum:
        if measure == "adjusted":
            return Sum(Value(0))
        if rows.model is not UsageRecord:
            return Sum(measure)
        return Sum("count" if measure in _COUNTED else measure, filter=_COUNTED.get(measure), default=0)

    totals = {f"sum_{name}": total(name) if sign > 0 else -total(name) for name in measures}
    return rows.values_list(*columns).annotate(**totals).order_by()


def _by_group(
    rows: Iterable[Any], groups: Sequence[str], measures: Sequence[str]
) -> Iterator[tuple[tuple[Any, ...], Sequence[int]]]:
    """Splits each row into the groups' values and the amounts, and repeats it for each of its tags."""
    for row in rows:
        values, amounts = row[: len(groups)], row[-len(measures) :]
        if "tag" in groups:
            at = groups.index("tag")
            yield from (((*values[:at], tag, *values[at + 1 :]), amounts) for tag in values[at].split(","))
        else:
            yield values, amounts
