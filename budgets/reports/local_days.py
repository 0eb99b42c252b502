"""Reads many days of any UTC offset in one statement, so that a report's cost follows its rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from django.db.models import CharField, Count, Func, Q, QuerySet

from budgets.models import Span
from budgets.periods import DAY
from budgets.reports.ranges import Range
from budgets.reports.sources import Part, parts_of

# A batch of days is summed at once and held in memory. One day is a batch, however many rollups it has.
BATCH_DAYS, BATCH_ROLLUPS = 62, 5000


class LocalDate(Func):
    """A time's date at a UTC offset, as text. Django's `TruncDate` calls Python for each row of SQLite."""

    output_field = CharField()
    template = "to_char(%(expressions)s AT TIME ZONE 'UTC' + interval '%(seconds)d seconds', 'YYYY-MM-DD')"

    def __init__(self, column: str, offset: timedelta) -> None:
        super().__init__(column, seconds=int(offset.total_seconds()))

    def as_sqlite(self, compiler: Any, connection: Any, **context: Any) -> Any:
        # SQLite would round the day's last half millisecond up into the next day.
        template = "date(substr(%(expressions)s, 1, 19), '%(seconds)+d seconds')"
        return self.as_sql(compiler, connection, template=template, **context)


def batches_of(days: Sequence[Range], rollups: Sequence[QuerySet[Any]]) -> Iterator[Sequence[Range]]:
    """Runs of the days, in order. Those in which the rollups show no usage may be left out."""
    for first in range(0, len(days), BATCH_DAYS):
        window = days[first : first + BATCH_DAYS]
        rows = _rollups_by_day(Range(window[0].start, window[-1].end), rollups)
        batch, size = [], 0
        for day in window:
            first_touched, last_touched = day.start.timestamp() // DAY, day.end.timestamp() // DAY
            if found := max(rows[first_touched], rows[last_touched]):
                batch.append(day)
                size += found
            if size >= BATCH_ROLLUPS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


def _rollups_by_day(period: Range, rollups: Sequence[QuerySet[Any]]) -> Counter[float]:
    """By the number of the UTC day."""
    rows: Counter[float] = Counter()
    touching = Q(span=Span.DAY, start__gt=period.start - timedelta(days=1), start__lt=period.end)
    for table in rollups:
        # Counting `pk`, SQLite would read everyone's rows from the unique index, which has all that it needs.
        for start, count in table.filter(touching).values_list("start").annotate(Count("cost")).order_by():
            rows[start.timestamp() // DAY] += count
    return rows


def conditions_for(days: Sequence[Range], sees_little: bool) -> dict[Span | None, Q]:
    """For each span, and under None for the records, the rows that make up the days, each within one.

    For someone who sees little, one range of their own rows is cheapest, so the days' ends are stated too.
    For anyone else, that would have the database read every row between them.
    """
    pieces: dict[Span | None, list[Range]] = defaultdict(list)
    for day in days:
        for span, piece, _ in parts_of(day):
            if pieces[span] and pieces[span][-1].end == piece.start:
                piece = Range(pieces[span].pop().start, piece.end)
            pieces[span].append(piece)
    whole = Range(days[0].start, days[-1].end)
    return {
        span: Q(*(Part(span, piece).condition for piece in ranges), _connector=Q.OR)
        & (Part(span, whole).condition if sees_little else Q())
        for span, ranges in pieces.items()
    }
