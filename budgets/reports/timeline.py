"""Traffic and cost over time, for charts."""

from datetime import datetime
from operator import add
from typing import Any, Literal, NamedTuple

from django.core.exceptions import ValidationError
from django.db.models import Sum

from accounts.actor import Actor
from budgets.models.usage import SUMS
from budgets.periods import DAY, HOUR, as_datetime
from budgets.reports.ranges import Range
from budgets.reports.sources import rollups_for

MAX_POINTS = 4000


class Point(NamedTuple):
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
    """A point for each whole UTC hour or day that the range touches, in two queries at most."""
    step = HOUR if span == "hour" else DAY
    starts = range(int(period.start.timestamp() // step * step), -int(-period.end.timestamp() // 1), step)
    if len(starts) > MAX_POINTS:
        raise ValidationError({"to": f"A chart covers {MAX_POINTS} {span}s at most."})
    totals = {as_datetime(start): (0,) * len(SUMS) for start in starts}
    for rollups in rollups_for(actor, where):
        rows = rollups.filter(span=span, start__gte=as_datetime(starts.start), start__lt=period.end, **where)
        for start, *amounts in rows.values_list("start").annotate(*(Sum(name) for name in SUMS)).order_by():
            totals[start] = tuple(map(add, totals[start], map(int, amounts)))
    return [Point(start, *amounts) for start, amounts in totals.items()]
