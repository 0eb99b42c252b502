"""Traffic and cost over time, for charts."""

from datetime import datetime
from math import ceil
from typing import Any, Literal, NamedTuple

from django.core.exceptions import ValidationError

from accounts.actor import Actor
from budgets.models.usage import SUMS
from budgets.periods import DAY, HOUR, as_datetime
from budgets.reports.ranges import Range
from budgets.reports.sums import sum_usage

MAX_POINTS = 4000


class Point(NamedTuple):
    """The usage of one hour or day."""

    start: datetime
    requests: int
    refused_requests: int
    failed_requests: int
    estimated_requests: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    cost: int


def timeline(actor: Actor, period: Range, span: Literal["hour", "day"], **where: Any) -> list[Point]:
    """A point for each UTC hour or day that the range touches."""
    step = HOUR if span == "hour" else DAY
    starts = range(int(period.start.timestamp() // step * step), ceil(period.end.timestamp()), step)
    if len(starts) > MAX_POINTS:
        raise ValidationError({"to": f"A chart covers {MAX_POINTS} {span}s at most."})
    sums = sum_usage(actor, Range(as_datetime(starts.start), period.end), [span], SUMS, where)
    return [Point(start, *sums.get((start,), [0] * len(SUMS))) for start in map(as_datetime, starts)]
