"""The list of organisations, one organisation's page, and their dialogs."""

from django.db.models import Q
from django.http import HttpResponse

from accounts import rights
from accounts.models import Organisation, Team
from accounts.services import tree
from llmflow.console import lookups
from llmflow.console.ui.dialogs import ask, bind, confirm, counted, done, effects_of_disabling, errors_on
from llmflow.console.ui.forms import Form, NameForm, StateSearch
from llmflow.console.ui.gauges import budget_panel
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader, header_of
from llmflow.console.ui.pages import PageRequest, page, paged, show
from llmflow.console.ui.tables import count_by, spent_this_month, team_table
from llmflow.core import config


@page
def orgs(request: PageRequest) -> HttpResponse:
    actor, form = request.actor, StateSearch(request.GET)
    listing = paged(request, form.narrow(Organisation.objects.visible_to(actor), "name").order_by("name"))
    teams = count_by(Team.objects.visible_to(actor).filter(org__in=list(listing), disabled_at=None), "org")
    spent = spent_this_month(Organisation.objects.readable_by(actor), list(listing))
    rows = [
        {
            "org": org,
            "share": _share_percent(org),
            "teams": teams.get(org.pk, 0),
            "spent": spent.get(org.name),
        }
        for org in listing
    ]
    actions = [PageLink("New organisation", url("new-org"), "primary")] * rights.may_manage_orgs(actor)
    header = PageHeader("Organisations", "The institutions that share the cluster", actions=actions)
    return show(request, "orgs", header, form=form, listing=listing, rows=rows)


@page
def org_detail(request: PageRequest, name: str) -> HttpResponse:
    actor, org = request.actor, lookups.org(request.actor, name)
    return show(
        request,
        "org",
        header_of(actor, org),
        org=org,
        share=_share_percent(org),
        is_readable=Organisation.objects.readable_by(actor).contains(org),
        may_configure=not org.disabled and rights.may_set_allowlist(actor, org),
        **budget_panel(actor, org),
        **team_table(request, Q(org=org)),
    )


@page
def new_org(request: PageRequest) -> HttpResponse:
    rights.require(rights.may_manage_orgs(request.actor), "create organisations")
    form = bind(request, NameForm)
    if form.is_valid():
        with errors_on(form):
            org = tree.create_org(request.actor, form.cleaned_data["name"])
            return done(request, f"{org} is created. Next, add its admin and its teams.", org)
    note = "It only borrows idle capacity until the configuration file gives it a share."
    return ask(
        request, form, "New organisation", PageLink("Organisations", url("orgs")), "Create organisation", note
    )


@page
def disable_org(request: PageRequest, name: str) -> HttpResponse:
    org, form = lookups.org(request.actor, name), bind(request, Form)
    rights.require(rights.may_manage_orgs(request.actor), "disable organisations")
    if form.is_valid():
        tree.disable_org(request.actor, org)
        return done(request, f"{org} is disabled.", org)
    effects = [
        f"It disables {counted(org.teams.filter(disabled_at=None).count(), 'team')}.",
        *effects_of_disabling(Q(team__org=org), Q(org=org) | Q(team__org=org)),
    ]
    return confirm(request, form, f"Disable {org}?", org, "Disable organisation", effects)


def _share_percent(org: Organisation) -> float:
    declared = config.current().orgs.get(org.name)
    return float(100 * declared.share) if declared else 0
