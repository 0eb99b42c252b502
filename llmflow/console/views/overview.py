"""The first page: recent usage, the fullest budgets, and warnings."""

from django.http import HttpResponse

from accounts import rights
from accounts.actor import Actor
from budgets.periods import billing_zone
from budgets.reports.rankings import largest
from budgets.reports.sources import Selection
from budgets.reports.sums import total_usage
from llmflow.console.ui import charts
from llmflow.console.ui.budget_warnings import budget_news
from llmflow.console.ui.forms import DEFAULT_DAYS, recent_days
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader, first_step
from llmflow.console.ui.pages import PageRequest, page, show
from llmflow.console.ui.warnings import offer_to_link, warnings_for
from llmflow.console.views.usage import TOTALLED

SHOWN_BUDGETS, SHOWN_WARNINGS = 6, 5


@page
def overview(request: PageRequest) -> HttpResponse:
    actor = request.actor
    recent = Selection(actor, recent_days())
    group = "org" if actor.sees_everything else "team" if actor.readable_orgs else "model"
    totals = total_usage(recent, TOTALLED)
    # Where no model has a price, a chart of cost would be empty.
    measure = "cost" if totals["cost"] else "requests"
    rows = largest(recent, [group], measure, charts.RANKED_ROWS)
    budgets = budget_news(actor)
    found = budgets.personal + offer_to_link(request) + warnings_for(actor, budgets.warnings, recent)
    may_create_key = rights.teams_for_new_keys(actor).exists()
    actions = [PageLink("Create a key", url("new-key"), "primary")] * may_create_key
    return show(
        request,
        "overview",
        PageHeader("Overview", f"The last {DEFAULT_DAYS} days, in {billing_zone()}", actions=actions),
        totals=totals,
        chart=charts.chart(recent, measure, rows) if rows else None,
        group=group,
        gauges=budgets.gauges[:SHOWN_BUDGETS],
        warnings=found[:SHOWN_WARNINGS],
        further_warnings=found[SHOWN_WARNINGS:],
        step=None if rows else first_step(actor) or _first_account(actor),
    )


def _first_account(actor: Actor) -> PageLink | None:
    """The first step for someone who has no team to make a key in."""
    if rights.orgs_for_new_teams(actor).exists():
        return PageLink("Create a team", url("new-team"))
    return PageLink("Create an organisation", url("new-org")) if rights.may_manage_orgs(actor) else None
