"""Usage over time, as the series that static/chart.js draws."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal

from django.db.models import F, Sum, Value
from django.db.models.functions import Concat

from accounts.actor import Actor
from accounts.models import User
from budgets.money import NANO
from budgets.reports.ranges import Range
from budgets.reports.sources import rollups_for
from budgets.reports.timeline import Point
from llmflow.console.rankings import COLUMNS, Row

MAX_SERIES = 6
# One row more shows whether there are others.
RANKED_ROWS = MAX_SERIES + 1
HOURLY_UP_TO = timedelta(days=3)
MEASURES = {
    "cost": "GPU-hours",
    "requests": "Requests",
    "prompt_tokens": "Prompt tokens",
    "completion_tokens": "Completion tokens",
}

Series = dict[str, list[int]]


def span_of(period: Range) -> Literal["hour", "day"]:
    return "hour" if period.end - period.start <= HOURLY_UP_TO else "day"


def chart(period: Range, points: Sequence[Point], measure: str, series: Series) -> dict[str, Any]:
    form = "%d %b %H:00" if span_of(period) == "hour" else "%d %b"
    unit = NANO if measure == "cost" else 1
    return {
        "unit": MEASURES[measure],
        "labels": [f"{point.start:{form}}".lstrip("0") for point in points],
        "series": [
            {"name": name, "values": [value / unit for value in values]} for name, values in series.items()
        ],
    }


def split_by(
    actor: Actor,
    period: Range,
    points: Sequence[Point],
    measure: str,
    group: str,
    ranked: Sequence[Row],
    where: Mapping[str, Any],
) -> Series:
    """A series for each of the first rows, and one for all the rest. A project's is `team/project`."""
    names = [
        "{team}/{project}".format(**row.names) if group == "project" else row.names[group] for row in ranked
    ]
    shown = names[:MAX_SERIES]
    amounts: dict[str, dict[datetime, int]] = {name: {} for name in shown}
    for start, name, amount in _sums(actor, period, measure, group, shown, where):
        if name in amounts:
            amounts[name][start] = amounts[name].get(start, 0) + int(amount)
    series = {_label(name, group): [amounts[name].get(point.start, 0) for point in points] for name in shown}
    # A request counts under each of its tags, so the rest is not the total less the others.
    if len(names) > len(shown) and group != "tag":
        columns = zip(points, *series.values(), strict=True)
        series["All others"] = [getattr(point, measure) - sum(parts) for point, *parts in columns]
    return series


def _label(name: str, group: str) -> str:
    is_unnamed = not name or (group == "project" and name.endswith("/"))
    return f"{name}(none)" if is_unnamed else name


def _sums(
    actor: Actor, period: Range, measure: str, group: str, shown: Sequence[str], where: Mapping[str, Any]
) -> list[tuple[datetime, str, int]]:
    column = COLUMNS.get(group, group)
    names: dict[Any, str] = {name: name for name in shown}
    if group == "user":
        names = {0: ""} | dict(User.objects.filter(name__in=shown).values_list("pk", "name"))
    sums = []
    for rollups in rollups_for(actor, {column, *where}):
        rows = rollups.filter(span=span_of(period), start__gte=period.start, start__lt=period.end, **where)
        rows = rows.annotate(series=Concat("team", Value("/"), column) if group == "project" else F(column))
        if group != "tag":
            rows = rows.filter(series__in=list(names))
        for start, value, amount in rows.values_list("start", "series").annotate(Sum(measure)).order_by():
            sums += [
                (start, name, amount) for name in (value.split(",") if group == "tag" else [names[value]])
            ]
    return sums
