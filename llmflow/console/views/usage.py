"""The usage page: totals, a chart and a table by any grouping, and its download."""

from collections.abc import Iterable
from typing import Any

from django import forms
from django.http import HttpResponse, HttpResponseBase

from accounts.actor import Actor
from accounts.models import Key, User
from budgets.models.usage import SUMS
from budgets.periods import billing_zone
from budgets.reports import spend
from budgets.reports.amounts import Priced, priced_sums
from budgets.reports.rankings import RankedRow, around, largest
from budgets.reports.sources import Selection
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
TOTALLED = (*SUMS, "adjusted")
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
    charts.require_room(form.period)
    actor, groups, measure = request.actor, form.groups, form.cleaned_data["measure"]
    selected = Selection(actor, form.period, form.where())
    outer = spend.parse_groups(form.cleaned_data["group"])
    charted = [] if groups == outer else largest(selected, outer, measure, MAX_BY_DAY + 1)
    only_largest = "day" in groups and len(charted) > MAX_BY_DAY
    ranked = around(selected, charted[:MAX_BY_DAY]) if only_largest else selected
    rows = largest(ranked, groups, measure, MAX_ROWS)
    totals = priced_sums(selected, [], TOTALLED)[()]
    summary: dict[str, Any] = {"totals": {**totals.sums, "money": totals.money}}
    if not rows:
        return summary | {"step": first_step(actor)}
    charted, listing = charted or rows, paged(request, rows)
    labels = _key_labels(actor, [*listing, *charted[: charts.MAX_SERIES]])
    # Thousands of rows are ranked by one measure. The others, and the money, are summed for this page alone.
    priced = priced_sums(around(selected, listing), groups, TABULATED)
    shown = [_row(request, row, priced[tuple(row.values.values())], labels) for row in listing]
    return summary | {
        "has_adjustments": any(row["adjusted"] for row in shown),
        "chart": charts.chart(selected, measure, charted, labels),
        "columns": [(GROUPS | TIMES)[group] for group in groups],
        "listing": listing,
        "rows": shown,
        "is_cut_off": len(rows) == MAX_ROWS,
        "most_by_day": MAX_BY_DAY if only_largest else None,
        "largest": rows[0].amount,
    }


def _key_labels(actor: Actor, rows: Iterable[RankedRow]) -> dict[str, str]:
    """A label for each key's ID: its name and, since names repeat, the end of the ID."""
    shown = [row.names["key"] for row in rows if "key" in row.names]
    named = Key.objects.visible_to(actor).filter(pk__in=shown).exclude(name="")
    return {key.id: f"{key.name[:40]} (\u2026{key.id[-6:]})" for key in named}


def _row(request: PageRequest, row: RankedRow, priced: Priced, labels: dict[str, str]) -> dict[str, Any]:
    links = [_narrowing(request, group, row.names) for group in row.names]
    cells = [link._replace(label=labels.get(link.label, link.label)) for link in links]
    return {"cells": cells, "charted": row.amount, "money": priced.money, **priced.sums}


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
