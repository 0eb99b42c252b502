"""Traffic and cost over time, for charts."""

from datetime import date
from math import ceil
from typing import Any, Literal, NamedTuple

from django.core.exceptions import ValidationError

from accounts.actor import Actor
from budgets.models.usage import SUMS
from budgets.periods import DAY, HOUR, as_datetime
from budgets.reports.ranges import Period, Range
from budgets.reports.sums import sum_usage

MAX_POINTS = 4000
MEASURES = (*SUMS, "adjusted")


class Point(NamedTuple):
    """The usage of one UTC hour, whose start is a time, or of one local day."""

    start: date
    requests: int
    refused_requests: int
    failed_requests: int
    estimated_requests: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    cost: int
    # The adjustments' part of the cost.
    adjusted: int = 0


def timeline(actor: Actor, period: Period, span: Literal["hour", "day"], **where: Any) -> list[Point]:
    """A point for each hour that the period touches, or for each day that begins in it."""
    first, end = (moment.timestamp() for moment in period.in_time())
    if end - first > MAX_POINTS * (HOUR if span == "hour" else DAY):
        raise ValidationError({"to": f"A chart covers {MAX_POINTS} {span}s at most."})
    starts: list[date]
    if span == "day":
        period = period.in_days()
        starts = [day.start for day in period.days()]
    else:
        hours = range(int(first // HOUR * HOUR), ceil(end), HOUR)
        starts = [as_datetime(hour) for hour in hours]
        if isinstance(period, Range):
            period = Range(as_datetime(hours.start), period.end)
    sums = sum_usage(actor, period, [span], MEASURES, where)
    # A day that was recorded in another zone has other hours.
    found = {*starts, *(start for (start,) in sums)}
    return [Point(start, *sums.get((start,), [0] * len(MEASURES))) for start in sorted(found)]
