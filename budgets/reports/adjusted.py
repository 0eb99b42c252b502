"""What adjustments add to a sum of usage. Each counts at the start of the day on which it is booked."""

from collections.abc import Iterator, Sequence
from typing import Any

from django.db.models import QuerySet, Sum

from budgets.models import Adjustment
from budgets.periods import HOUR, as_datetime, midnight
from budgets.reports.ranges import Period, Range

# The measures to which an adjustment adds its cost. It adds nothing to any other.
_MEASURES = ("cost", "adjusted")
_TIMES = ("start", "day", "month")


def adjusted_rows(
    adjustments: QuerySet[Adjustment], period: Period, columns: Sequence[str], measures: Sequence[str]
) -> Iterator[tuple[Any, ...]]:
    """Rows of the columns' values and then the measures, as a query of rollups gives them."""
    days = period.in_days()
    booked = adjustments.filter(booked_on__gte=days.start, booked_on__lt=days.end)
    stored = ["booked_on", *(column for column in columns if column not in _TIMES)]
    for *values, cost in booked.values_list(*stored).annotate(Sum("cost")).order_by():
        row = dict(zip(stored, values, strict=True))
        day = row["day"] = row["booked_on"]
        row["month"] = day.isoformat()[:7]
        if "start" in columns:
            row["start"] = as_datetime(midnight(day) // HOUR * HOUR)
        if isinstance(period, Range):
            row["day"] = as_datetime(midnight(day)).astimezone(period.start.tzinfo).date()
        yield (*(row[column] for column in columns), *(cost if name in _MEASURES else 0 for name in measures))
