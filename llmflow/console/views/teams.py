"""The list of teams, one team's page, and their dialogs."""

from django import forms
from django.db.models import Q
from django.http import HttpResponse

from accounts import rights
from accounts.models import Key, Team
from accounts.services import tree
from llmflow.console import lookups
from llmflow.console.ui.dialogs import ask, bind, confirm, done, effects_of_disabling, errors_on
from llmflow.console.ui.forms import Form, NameForm, StateSearch
from llmflow.console.ui.gauges import budget_panel
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader, header_of
from llmflow.console.ui.pages import PageRequest, page, paged, show
from llmflow.console.ui.tables import count_by, team_table


class TeamForm(NameForm):
    org = forms.ChoiceField(label="Organisation")


@page
def teams(request: PageRequest) -> HttpResponse:
    may_create = rights.orgs_for_new_teams(request.actor).exists()
    actions = [PageLink("New team", url("new-team"), "primary")] * may_create
    header = PageHeader("Teams", "Labs and groups, with their people, projects and keys", actions=actions)
    return show(request, "teams", header, **team_table(request, Q()))


@page
def team_detail(request: PageRequest, name: str) -> HttpResponse:
    actor, team = request.actor, lookups.team(request.actor, name)
    form = StateSearch(request.GET)
    projects = paged(request, form.narrow(team.projects.order_by("name"), "name"))
    keys = count_by(Key.objects.visible_to(actor).live().filter(project__in=list(projects)), "project")
    return show(
        request,
        "team",
        header_of(actor, team),
        team=team,
        form=form,
        listing=projects,
        projects=[(project, keys.get(project.pk, 0)) for project in projects],
        is_readable=Team.objects.readable_by(actor).contains(team),
        may_configure=not team.disabled and rights.may_configure_team(actor, team),
        **budget_panel(actor, team),
    )


@page
def new_team(request: PageRequest) -> HttpResponse:
    homes = {org.name: org for org in rights.orgs_for_new_teams(request.actor)}
    rights.require(bool(homes), "create teams")
    form = bind(request, TeamForm, org=request.GET.get("org"))
    form.choose_from("org", zip(homes, homes, strict=True))
    if form.is_valid():
        with errors_on(form):
            team = tree.create_team(request.actor, homes[form.cleaned_data["org"]], form.cleaned_data["name"])
            return done(request, f"{team} is created. Next, add its people and set its budget.", team)
    return ask(request, form, "New team", PageLink("Teams", url("teams")), "Create team")


@page
def disable_team(request: PageRequest, name: str) -> HttpResponse:
    team, form = lookups.team(request.actor, name), bind(request, Form)
    rights.require(rights.may_manage_teams(request.actor, team.org), f"disable {team}")
    if form.is_valid():
        tree.disable_team(request.actor, team)
        return done(request, f"{team} is disabled.", team)
    effects = effects_of_disabling(Q(team=team), Q(team=team))
    return confirm(request, form, f"Disable {team}?", team, "Disable team", effects)
