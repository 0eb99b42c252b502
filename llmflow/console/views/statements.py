"""The monthly statements: their list, one to print, and their downloads."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from operator import attrgetter

from django import forms
from django.core.exceptions import ValidationError
from django.http import Http404, HttpResponse, HttpResponseBase
from django.utils import timezone

from accounts import rights
from accounts.actor import Actor
from accounts.models import Organisation
from budgets.periods import billing_zone
from budgets.reports.lines import Line, Total, total_of
from budgets.reports.ranges import Days, parse_month, today
from llmflow.console import lookups
from llmflow.console.ui.forms import FilterForm
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, csv_download, page, show
from proxy.statements.monthly import as_report, orgs_for, statements_of

RECENT_MONTHS = 6


class MonthForm(FilterForm):
    month = forms.CharField(
        max_length=20,
        widget=forms.TextInput({"type": "month", "placeholder": "2026-10"}),
        initial=lambda: f"{today():%Y-%m}",
    )

    def clean_month(self) -> Days:
        try:
            return parse_month(self.cleaned_data["month"])
        except ValidationError as error:
            raise ValidationError(error.messages) from None


@page
def statements(request: PageRequest) -> HttpResponse:
    return _show_list(request, MonthForm(request.GET))


@page
def statements_download(request: PageRequest) -> HttpResponseBase:
    if not (form := MonthForm(request.GET)).is_valid():
        return _show_list(request, form)
    month = form.cleaned_data["month"]
    report = as_report(statements_of(request.actor, month))
    return csv_download(request, report, f"statements-{month.start:%Y-%m}")


@page
def statement(request: PageRequest, name: str, month: str) -> HttpResponse:
    org, days = _find(request.actor, name, month)
    (found,) = statements_of(request.actor, days, org.name)
    every_line = [*found.usage, *found.adjusted]
    header = PageHeader(
        f"Statement for {org}, {days.start:%B %Y}",
        "" if found.has_ended else "Provisional: the month has not ended.",
        breadcrumbs=[PageLink("Statements", url("statements"))],
        actions=[PageLink("Download CSV", url("statement-csv", org.name, f"{days.start:%Y-%m}"))],
    )
    return show(
        request,
        "statement",
        header,
        statement=found,
        last_day=days.end - timedelta(days=1),
        now=timezone.now(),
        subtotals={
            "Funding code": _totals_by(every_line, attrgetter("grant")),
            "Team": _totals_by(every_line, attrgetter("team")),
            "Model": _totals_by(every_line, attrgetter("model")),
        },
    )


@page
def statement_csv(request: PageRequest, name: str, month: str) -> HttpResponseBase:
    org, days = _find(request.actor, name, month)
    report = as_report(statements_of(request.actor, days, org.name))
    return csv_download(request, report, f"statement-{org}-{days.start:%Y-%m}")


def _find(actor: Actor, name: str, month: str) -> tuple[Organisation, Days]:
    try:
        return lookups.one_of(orgs_for(actor), name=name), parse_month(month)
    except ValidationError as error:
        raise Http404(" ".join(error.messages)) from None


def _totals_by(lines: Iterable[Line], name_of: Callable[[Line], str]) -> list[tuple[str, Total]]:
    groups: dict[str, list[Line]] = {}
    for line in lines:
        groups.setdefault(name_of(line), []).append(line)
    return [(name, total_of(groups[name])) for name in sorted(groups)]


def _show_list(request: PageRequest, form: MonthForm) -> HttpResponse:
    month = form.cleaned_data["month"] if form.is_valid() else None
    style = "primary" if rights.may_adjust(request.actor) else "plain"
    header = PageHeader(
        "Statements",
        f"A month begins at midnight, {billing_zone()}",
        actions=[PageLink("Adjustments", url("adjustments"), style)],
    )
    return show(
        request,
        "statements",
        header,
        status=200 if month else 400,
        form=form,
        periods=_recent_months(month),
        statements=statements_of(request.actor, month) if month else [],
        apply=url("statements"),
        download=url("statements-download"),
    )


def _recent_months(shown: Days | None) -> list[PageLink]:
    month, links = Days.month_of(today()), []
    for _ in range(RECENT_MONTHS):
        style = "current" if month == shown else "plain"
        links.append(PageLink(f"{month.start:%b %Y}", f"?month={month.start:%Y-%m}", style))
        month = Days.month_of(month.start - timedelta(days=1))
    return links
