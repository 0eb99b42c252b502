"""The fair-share page: who holds slots now, and how far each share was honoured over a period."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from django.http import HttpResponse, HttpResponseBase

from accounts.actor import Actor
from budgets.periods import HOUR
from budgets.reports.spend import Report
from llmflow.console.ui.forms import DayRangeForm, period_shortcuts
from llmflow.console.ui.links import url
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, csv_download, page, show
from proxy.http.fairshare import Row, pools_seen_by
from proxy.models import SLOT_SECONDS, ShareHour

COLUMNS = (
    "pool",
    "org",
    "entitled_slot_hours",
    "honoured_slot_hours",
    "honoured_percent",
    "borrowed_slot_hours",
    "lent_slot_hours",
    "received_slot_hours",
)


def pools_for_display(actor: Actor) -> list[Row]:
    """The pools, with the parts of each organisation's bar, and one scale for all bars of a pool."""
    pools = pools_seen_by(actor)
    for pool in pools:
        for org in pool["orgs"]:
            org["own"] = min(org["inflight"], org["reserved"])
            org["beyond"] = org["inflight"] - org["own"]
            org["unlisted"] = org["inflight"] - sum(team["inflight"] for team in org["teams"])
        pool["scale"] = max([1, pool["capacity"], *(org["inflight"] for org in pool["orgs"])])
    return pools


@page
def fair_share(request: PageRequest) -> HttpResponse:
    return _show(request, DayRangeForm(request.GET))


@page
def statement_download(request: PageRequest) -> HttpResponseBase:
    form = DayRangeForm(request.GET)
    if not form.is_valid():
        return _show(request, form)
    # Each row names its period, so that statements can be filed, renamed and pasted together.
    first, last = (str(form.cleaned_data[end]) for end in ("first", "last"))
    rows = [[first, last, *(line[column] for column in COLUMNS)] for line in _statement(request.actor, form)]
    report = Report(["first_day", "last_day", *COLUMNS], rows)
    return csv_download(request, report, f"fair-share-{first}-to-{last}")


def _show(request: PageRequest, form: DayRangeForm) -> HttpResponse:
    return show(
        request,
        "fair-share",
        PageHeader("Fair share", "Slots held against each reservation"),
        apply=url("fair-share"),
        download=url("statement-download"),
        status=200 if form.is_valid() else 400,
        pools=pools_for_display(request.actor),
        form=form,
        periods=period_shortcuts(request.GET, form),
        statement=list(_statement(request.actor, form)) if form.is_valid() else [],
    )


def _statement(actor: Actor, form: DayRangeForm) -> Iterator[dict[str, Any]]:
    """Slot-hours by pool and organisation. Borrowed ones do not make up for a share that was withheld."""
    for line in ShareHour.objects.visible_to(actor).during(*form.period).totals("pool", "org"):
        seconds = {name: line[name] for name in SLOT_SECONDS}
        seconds["honoured"] = max(0.0, min(line["entitled"], line["received"] - line["borrowed"]))
        percent = round(Decimal(100 * seconds["honoured"] / line["entitled"]), 2) if line["entitled"] else ""
        hours = {f"{name}_slot_hours": round(Decimal(value / HOUR), 6) for name, value in seconds.items()}
        yield {"pool": line["pool"], "org": line["org"], "honoured_percent": percent, **hours}
