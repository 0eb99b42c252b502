"""Usage over time, as the series that static/chart.js draws."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import Any

from django.core.exceptions import ValidationError

from budgets.money import NANO
from budgets.periods import HOUR, as_datetime, billing_zone
from budgets.reports.ranges import Days
from budgets.reports.rankings import RankedRow, around
from budgets.reports.sources import Selection
from budgets.reports.sums import sum_usage

MAX_SERIES = 6
# How many rows to rank for a chart. The extra one shows whether "All others" is needed.
RANKED_ROWS = MAX_SERIES + 1
HOURLY_UP_TO = timedelta(days=3)
MAX_DAYS = 4000
MEASURES = {
    "cost": "GPU-hours",
    "requests": "Requests",
    "prompt_tokens": "Prompt tokens",
    "completion_tokens": "Completion tokens",
}


def require_room(period: Days) -> None:
    if (period.end - period.start).days > MAX_DAYS:
        raise ValidationError({"to": f"A chart covers {MAX_DAYS} days at most."})


def chart(
    usage: Selection, measure: str, ranked: Sequence[RankedRow], labels: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """A series for each of the first ranked rows, and one for all the rest. `labels` renames some."""
    shown, groups = ranked[:MAX_SERIES], list(ranked[0].values)
    span, starts = _steps_of(usage.period.in_days())
    parts = sum_usage(around(usage, shown), [span, *groups], [measure])
    # A request counts under each of its tags, so the rest is not the total less the others.
    has_rest = len(ranked) > len(shown) and "tag" not in groups
    totals = sum_usage(usage, [span], [measure]) if has_rest else {}
    # A day that was recorded in another zone has other hours.
    starts = sorted({*starts, *(start for start, *_ in parts | totals)})
    series = {
        _label(row, labels or {}): [parts.get((start, *row.values.values()), [0])[0] for start in starts]
        for row in shown
    }
    if has_rest:
        columns = zip(starts, *series.values(), strict=True)
        series["All others"] = [totals.get((start,), [0])[0] - sum(taken) for start, *taken in columns]
    unit = NANO if measure == "cost" else 1
    return {
        "unit": MEASURES[measure],
        "labels": [_time_label(start) for start in starts],
        "series": [
            {"name": name, "values": [value / unit for value in values]} for name, values in series.items()
        ],
    }


def _steps_of(period: Days) -> tuple[str, list[date]]:
    """The group to sum by, and its values: the local days, or the UTC hours that a few of them touch."""
    if period.end - period.start > HOURLY_UP_TO:
        return "day", [day.start for day in period.days()]
    first, end = (int(moment.timestamp()) for moment in period.in_time())
    return "hour", [as_datetime(hour) for hour in range(first // HOUR * HOUR, end, HOUR)]


def _time_label(start: date) -> str:
    if isinstance(start, datetime):
        return f"{start.astimezone(billing_zone()):%d %b %H:%M}".lstrip("0")
    return f"{start.day} {start:%b}"


def _label(row: RankedRow, labels: Mapping[str, str]) -> str:
    if "project" in row.names:
        return f"{row.names['team']}/{row.names['project'] or '(none)'}"
    (name,) = row.names.values()
    return labels.get(name, name) or "(none)"
