"""The fair-share page: who holds slots now, and how far each share was honoured over a period."""

import math

from django.http import HttpResponse, HttpResponseBase

from accounts.actor import Actor
from budgets.reports.spend import Report
from llmflow.console.ui.forms import DayRangeForm, period_shortcuts
from llmflow.console.ui.links import url
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, csv_download, page, show
from proxy.http.fairshare import Row, pools_seen_by
from proxy.statements.shares import Share, shares_of


def pools_for_display(actor: Actor) -> list[Row]:
    """The pools, with the parts of each organisation's bar, and one scale for all bars of a pool."""
    pools = pools_seen_by(actor)
    for pool in pools:
        for org in pool["orgs"]:
            # A share that ends in part of a slot is had by holding that slot for part of the time.
            org["own"] = min(org["inflight"], math.ceil(org["quota"]))
            org["beyond"] = org["inflight"] - org["own"]
            org["unlisted"] = org["inflight"] - sum(team["inflight"] for team in org["teams"])
        pool["scale"] = max([1, pool["capacity"], *(org["inflight"] for org in pool["orgs"])])
    return pools


@page
def fair_share(request: PageRequest) -> HttpResponse:
    return _show(request, DayRangeForm(request.GET))


@page
def shares_download(request: PageRequest) -> HttpResponseBase:
    form = DayRangeForm(request.GET)
    if not form.is_valid():
        return _show(request, form)
    # Each row names its period, so that statements can be filed, renamed and pasted together.
    first, last = (str(form.cleaned_data[end]) for end in ("first", "last"))
    rows = [[first, last, *share] for share in shares_of(request.actor, form.period)]
    report = Report(["first_day", "last_day", *Share._fields], rows)
    return csv_download(request, report, f"fair-share-{first}-to-{last}")


def _show(request: PageRequest, form: DayRangeForm) -> HttpResponse:
    return show(
        request,
        "fair-share",
        PageHeader("Fair share", "Slots held against each share"),
        apply=url("fair-share"),
        download=url("shares-download"),
        status=200 if form.is_valid() else 400,
        pools=pools_for_display(request.actor),
        form=form,
        periods=period_shortcuts(request.GET, form),
        shares=shares_of(request.actor, form.period) if form.is_valid() else [],
    )
