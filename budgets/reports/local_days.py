"""Reads many days, of billing or of any UTC offset, in one statement, so that cost follows the rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, date, timedelta
from typing import Any, TypeVar

from django.db.models import Count, DateField, Func, Q, QuerySet

from budgets.models import Span
from budgets.periods import as_datetime, midnight
from budgets.reports.ranges import Days, Range
from budgets.reports.sources import Part, parts_of

# A batch of days is summed at once and held in memory. One day is a batch, however many rollups it has.
BATCH_DAYS, BATCH_ROLLUPS = 62, 5000

P = TypeVar("P", Range, Days)


class LocalDate(Func):
    """A time's date at a UTC offset. Django's `TruncDate` calls Python for each row of SQLite."""

    output_field = DateField()
    template = "(%(expressions)s AT TIME ZONE 'UTC' + interval '%(seconds)d seconds')::date"

    def __init__(self, column: str, offset: timedelta) -> None:
        super().__init__(column, seconds=int(offset.total_seconds()))

    def as_sqlite(self, compiler: Any, connection: Any, **context: Any) -> Any:
        # SQLite would round the day's last half millisecond up into the next day.
        template = "date(substr(%(expressions)s, 1, 19), '%(seconds)+d seconds')"
        return self.as_sql(compiler, connection, template=template, **context)


def batches_of(days: Sequence[P], rollups: Sequence[QuerySet[Any]]) -> Iterator[Sequence[P]]:
    """Runs of the days, in order. Those in which the rollups show no usage may be left out."""
    for first in range(0, len(days), BATCH_DAYS):
        window = {day: _utc_days_of(day) for day in days[first : first + BATCH_DAYS]}
        touched = [utc_day for utc_days in window.values() for utc_day in utc_days]
        rows = _rollups_by_day(min(touched), max(touched), rollups)
        batch, size = [], 0
        for day, utc_days in window.items():
            if found := max(rows[utc_day] for utc_day in utc_days):
                batch.append(day)
                size += found
            if size >= BATCH_ROLLUPS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


def _utc_days_of(day: Range | Days) -> list[date]:
    """Those that it can overlap. A local day may have been recorded in any zone."""
    if isinstance(day, Days):
        return [day.start - timedelta(days=1), *day]
    return [moment.astimezone(UTC).date() for moment in day]


def _rollups_by_day(first: date, last: date, rollups: Sequence[QuerySet[Any]]) -> Counter[date]:
    rows: Counter[date] = Counter()
    touching = Q(span=Span.DAY, start__range=[as_datetime(midnight(day, UTC)) for day in (first, last)])
    for table in rollups:
        # Counting `pk`, SQLite would read everyone's rows from the unique index, which has all that it needs.
        for start, count in table.filter(touching).values_list("start").annotate(Count("cost")).order_by():
            rows[start.date()] += count
    return rows


def conditions_for(days: Sequence[Range], sees_little: bool) -> dict[Span | None, Q]:
    """For each span, and under None for the records, the rows that make up the days, each within one.

    For someone who sees little, one range of their own rows is cheapest, so the days' ends are stated too.
    For anyone else, that would have the database read every row between them.
    """
    pieces: dict[Span | None, list[Range]] = defaultdict(list)
    for day in days:
        for span, part, _ in parts_of(day):
            piece = part.in_time()
            if pieces[span] and pieces[span][-1].end == piece.start:
                piece = Range(pieces[span].pop().start, piece.end)
            pieces[span].append(piece)
    whole = Range(days[0].start, days[-1].end)
    return {
        span: Q(*(Part(span, piece).condition for piece in ranges), _connector=Q.OR)
        & (Part(span, whole).condition if sees_little else Q())
        for span, ranges in pieces.items()
    }
