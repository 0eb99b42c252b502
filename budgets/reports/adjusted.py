"""What adjustments add to a sum of usage. Each counts at the start of the day on which it is booked."""

from collections.abc import Iterator, Sequence
from datetime import date
from functools import cache, partial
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
    stored = [column for column in columns if column not in _TIMES]
    adds_cost = [name in _MEASURES for name in measures]
    # A repricing books thousands of rows on one day.
    times_of = cache(partial(_times_of, period))
    for day, *values, cost in booked.values_list("booked_on", *stored).annotate(Sum("cost")).order_by():
        row = dict(zip(stored, values, strict=True), **times_of(day))
        yield (*map(row.get, columns), *[cost if adds else 0 for adds in adds_cost])


def _times_of(period: Period, day: date) -> dict[str, Any]:
    start = midnight(day)
    seen_on = as_datetime(start).astimezone(period.start.tzinfo).date() if isinstance(period, Range) else day
    return {"start": as_datetime(start // HOUR * HOUR), "day": seen_on, "month": day.isoformat()[:7]}
