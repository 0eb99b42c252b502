"""Usage over time, as the series that static/chart.js draws."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import Any, Literal

from accounts.actor import Actor
from budgets.money import NANO
from budgets.periods import billing_zone
from budgets.reports.ranges import Days
from budgets.reports.rankings import RankedRow
from budgets.reports.sums import COLUMNS, sum_usage
from budgets.reports.timeline import Point

MAX_SERIES = 6
# How many rows to rank for a chart. The extra one shows whether "All others" is needed.
RANKED_ROWS = MAX_SERIES + 1
HOURLY_UP_TO = timedelta(days=3)
MEASURES = {
    "cost": "GPU-hours",
    "requests": "Requests",
    "prompt_tokens": "Prompt tokens",
    "completion_tokens": "Completion tokens",
}

Series = dict[str, list[int]]


def span_of(period: Days) -> Literal["hour", "day"]:
    return "hour" if period.end - period.start <= HOURLY_UP_TO else "day"


def chart(points: Sequence[Point], measure: str, series: Series) -> dict[str, Any]:
    unit = NANO if measure == "cost" else 1
    return {
        "unit": MEASURES[measure],
        "labels": [_time_label(point.start) for point in points],
        "series": [
            {"name": name, "values": [value / unit for value in values]} for name, values in series.items()
        ],
    }


def split_by(
    actor: Actor,
    period: Days,
    points: Sequence[Point],
    measure: str,
    ranked: Sequence[RankedRow],
    where: Mapping[str, Any],
) -> Series:
    """A series for each of the first ranked rows, and one for all the rest."""
    if not (shown := ranked[:MAX_SERIES]):
        return {}
    groups = list(shown[0].values)
    # A record's tags are one joined text, so the database cannot pick out a single tag.
    only_shown = {
        f"{COLUMNS.get(group, group)}__in": [row.values[group] for row in shown]
        for group in groups
        if group != "tag"
    }
    sums = sum_usage(actor, period, [span_of(period), *groups], [measure], {**where, **only_shown})
    series = {
        _label(row): [sums.get((point.start, *row.values.values()), [0])[0] for point in points]
        for row in shown
    }
    # A request counts under each of its tags, so the rest is not the total less the others.
    if len(ranked) > len(shown) and "tag" not in groups:
        columns = zip(points, *series.values(), strict=True)
        series["All others"] = [getattr(point, measure) - sum(parts) for point, *parts in columns]
    return series


def _time_label(start: date) -> str:
    if isinstance(start, datetime):
        return f"{start.astimezone(billing_zone()):%d %b %H:%M}".lstrip("0")
    return f"{start.day} {start:%b}"


def _label(row: RankedRow) -> str:
    if "project" in row.names:
        return f"{row.names['team']}/{row.names['project'] or '(none)'}"
    (name,) = row.names.values()
    return name or "(none)"
