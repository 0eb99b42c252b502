"""The usage page: totals, a chart and a table by any grouping, and its download."""

from collections.abc import Iterable, Sequence
from typing import Any

from django import forms
from django.http import HttpResponse, HttpResponseBase

from accounts.actor import Actor
from accounts.models import Key, User
from budgets.periods import billing_zone
from budgets.reports import spend
from budgets.reports.amounts import currencies_around, money_by
from budgets.reports.rankings import RankedRow, largest
from budgets.reports.sums import COLUMNS
from budgets.reports.timeline import MEASURES, Point, timeline
from llmflow.console.ui import charts
from llmflow.console.ui.dialogs import errors_on
from llmflow.console.ui.forms import DayRangeForm, period_shortcuts
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader, first_step
from llmflow.console.ui.pages import PageRequest, csv_download, page, paged, show

GROUPS = {
    "org": "Organisation",
    "team": "Team",
    "project": "Project",
    "user": "Person",
    "key": "Key",
    "model": "Model",
    "pool": "Pool",
    "tag": "Tag",
    "grant": "Funding code",
}
TIMES = {"day": "Day", "month": "Month"}
NARROWED_BY = ("org", "team", "project", "user", "key", "model", "pool", "grant")
TABULATED = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens", "cost", "adjusted")
MAX_ROWS = 1000
# Only so many of the largest are shown day by day. Ranking every day of 10,000 keys is slow.
MAX_BY_DAY = 100
RANGE_FIELDS = {"from": "first", "to": "last"}


class UsageFilters(DayRangeForm):
    group = forms.ChoiceField(label="Group by", choices=GROUPS, initial="team")
    then = forms.ChoiceField(label="Then by", choices={"": "Nothing", **GROUPS, **TIMES}, required=False)
    measure = forms.ChoiceField(label="Chart", choices=charts.MEASURES, initial="cost")

    def __init__(self, query: Any) -> None:
        super().__init__(query)
        for name in NARROWED_BY:
            self.fields[name] = forms.CharField(required=False, max_length=200, widget=forms.HiddenInput)

    @property
    def groups(self) -> list[str]:
        return spend.parse_groups("{group},{then}".format(**self.cleaned_data))

    @property
    def narrowed(self) -> dict[str, str]:
        return {name: self.cleaned_data[name] for name in NARROWED_BY if self.cleaned_data.get(name)}

    def where(self) -> dict[str, Any]:
        where: dict[str, Any] = self.narrowed
        if name := where.pop("user", None):
            # -1 matches no usage, so the page does not reveal whether a person with this name exists.
            where["user_id"] = User.objects.named(name).values_list("pk", flat=True).first() or -1
        return where


def totals_of(points: Sequence[Point]) -> dict[str, Any]:
    totals = {name: sum(getattr(point, name) for point in points) for name in MEASURES}
    return totals | {"tokens": totals["prompt_tokens"] + totals["completion_tokens"]}


@page
def usage(request: PageRequest) -> HttpResponse:
    form, results = UsageFilters(request.GET), {}
    if form.is_valid():
        with errors_on(form, RANGE_FIELDS):
            results = _results(request, form)
    return _show(request, form, results)


@page
def usage_download(request: PageRequest) -> HttpResponseBase:
    """The whole range, whichever page of it is on the screen."""
    form = UsageFilters(request.GET)
    if form.is_valid():
        with errors_on(form, RANGE_FIELDS):
            report = spend.report(request.actor, form.period, form.groups, **form.where())
            return csv_download(request, report, "usage-{first}-to-{last}".format(**form.cleaned_data))
    return _show(request, form, {})


def _show(request: PageRequest, form: UsageFilters, results: dict[str, Any]) -> HttpResponse:
    return show(
        request,
        "usage",
        PageHeader("Usage", f"Days begin at midnight, {billing_zone()}"),
        apply=url("usage"),
        download=url("usage-download"),
        status=400 if form.errors else 200,
        form=form,
        periods=period_shortcuts(request.GET, form),
        narrowed=[_without(request, name, value) for name, value in form.narrowed.items()],
        **results,
    )


def _results(request: PageRequest, form: UsageFilters) -> dict[str, Any]:
    actor, period, groups, where = request.actor, form.period, form.groups, form.where()
    group, measure = form.cleaned_data["group"], form.cleaned_data["measure"]
    points = timeline(actor, period, charts.span_of(period), **where)
    measures = [measure, *(other for other in TABULATED if other != measure)]
    outer, only_largest = spend.parse_groups(group), {}
    charted = [] if groups == outer else largest(actor, period, outer, [measure], where, MAX_BY_DAY + 1)
    if "day" in groups and len(charted) > MAX_BY_DAY:
        only_largest = _lookups_for(outer, charted[:MAX_BY_DAY])
    rows = largest(actor, period, groups, measures, where | only_largest, MAX_ROWS)
    charted = charted or rows
    series = charts.split_by(actor, period, points, measure, charted, where)
    listing = paged(request, rows)
    labels = _key_labels(actor, [*listing, *charted[: charts.MAX_SERIES]])
    series = {labels.get(name, name): values for name, values in series.items()}
    totals, money = totals_of(points), {}
    if has_money := bool(rows and currencies_around(actor, period)):
        money = money_by(actor, period, groups, where | _lookups_for(groups, listing))
        totals["money"] = money_by(actor, period, [], where).get((), {})
    return {
        "totals": totals,
        "has_money": has_money,
        "has_adjustments": any(row.amounts["adjusted"] for row in listing),
        "chart": charts.chart(points, measure, series) if rows else None,
        "columns": [(GROUPS | TIMES)[group] for group in groups],
        "listing": listing,
        "rows": [
            _row(request, row, measure, labels) | {"money": money.get(tuple(row.values.values()))}
            for row in listing
        ],
        "is_cut_off": len(rows) == MAX_ROWS,
        "most_by_day": MAX_BY_DAY if only_largest else None,
        "step": None if rows else first_step(actor),
        "largest": rows[0].amounts[measure] if rows else 0,
    }


def _lookups_for(groups: Sequence[str], rows: Iterable[RankedRow]) -> dict[str, Any]:
    """Narrows usage to about these rows. The database cannot pick out one tag, and a month is no column."""
    return {
        f"{COLUMNS.get(group, group)}__in": {row.values[group] for row in rows}
        for group in groups
        if group != "tag" and group not in TIMES
    }


def _key_labels(actor: Actor, rows: Iterable[RankedRow]) -> dict[str, str]:
    """A label for each key's ID: its name and, since names repeat, the end of the ID."""
    shown = [row.names["key"] for row in rows if "key" in row.names]
    named = Key.objects.visible_to(actor).filter(pk__in=shown).exclude(name="")
    return {key.id: f"{key.name[:40]} (\u2026{key.id[-6:]})" for key in named}


def _row(request: PageRequest, row: RankedRow, measure: str, labels: dict[str, str]) -> dict[str, Any]:
    links = [_narrowing(request, group, row.names) for group in row.names]
    cells = [link._replace(label=labels.get(link.label, link.label)) for link in links]
    return {"cells": cells, "charted": row.amounts[measure], **row.amounts}


def _narrowing(request: PageRequest, group: str, names: dict[str, str]) -> PageLink:
    if not (value := names[group]) or group not in NARROWED_BY:
        return PageLink(value or "(none)", "")
    deeper = {"org": "team", "model": "team", "pool": "model", "grant": "team", "team": "user"}.get(
        group, "model"
    )
    within = {"team": names["team"]} if group == "project" else {}
    return PageLink(value, _changed(request, **within, **{group: value}, group=deeper, then=""))


def _without(request: PageRequest, name: str, value: str) -> PageLink:
    return PageLink(f"{GROUPS[name]}: {value}", _changed(request, **{name: ""}))


def _changed(request: PageRequest, **changes: str) -> str:
    return url("usage", **request.GET.dict() | changes | {"page": ""})
