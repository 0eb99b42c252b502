"""Organisations, teams and projects."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django import forms
from django.db.models import Count, Q, QuerySet, Sum
from django.http import HttpResponse
from django.utils import timezone

from accounts import rights
from accounts.models import Key, Organisation, Project, RoleBinding, Team
from accounts.rights import require
from accounts.services import tree
from budgets.models import ScopeSpend
from llmflow.console import lookups
from llmflow.console.ui.dialogs import ask, bind, confirm, counted, done, errors_on
from llmflow.console.ui.forms import Form, NodeSearch
from llmflow.console.ui.headers import Header, header_of
from llmflow.console.ui.links import Link, url
from llmflow.console.ui.pages import PageRequest, page, paged, show
from llmflow.console.views.budgets import budgets_on
from llmflow.console.views.keys import key_listing
from llmflow.core import config
from llmflow.core.config.values import NAME_RULE

FOR_GOOD = "Usage and history are kept. Restoring it brings back no key and no role."


class NameForm(Form):
    name = forms.CharField(max_length=64, help_text=f"Use {NAME_RULE}. It cannot be changed later.")


class TeamForm(NameForm):
    org = forms.ChoiceField(label="Organisation")


@page
def orgs(request: PageRequest) -> HttpResponse:
    actor, form = request.actor, NodeSearch(request.GET)
    listing = paged(request, form.narrow(Organisation.objects.visible_to(actor), "name").order_by("name"))
    teams = _counts(Team.objects.visible_to(actor).filter(org__in=list(listing), disabled_at=None), "org")
    spent = _spent_this_month(Organisation.objects.readable_by(actor), list(listing))
    rows = [
        {"org": org, "share": _share(org), "teams": teams.get(org.pk, 0), "spent": spent.get(org.name)}
        for org in listing
    ]
    actions = [Link("New organisation", url("new-org"), "primary")] * rights.may_manage_orgs(actor)
    header = Header("Organisations", "The institutions that share the cluster", actions=actions)
    return show(request, "orgs", header, form=form, listing=listing, rows=rows)


@page
def org_detail(request: PageRequest, name: str) -> HttpResponse:
    actor, org = request.actor, lookups.org(request.actor, name)
    return show(
        request,
        "org",
        header_of(actor, org),
        org=org,
        share=_share(org),
        is_readable=Organisation.objects.readable_by(actor).contains(org),
        may_configure=not org.disabled and rights.may_set_allowlist(actor, org),
        **budgets_on(actor, org),
        **_team_listing(request, Q(org=org)),
    )


@page
def teams(request: PageRequest) -> HttpResponse:
    may_create = rights.orgs_for_new_teams(request.actor).exists()
    actions = [Link("New team", url("new-team"), "primary")] * may_create
    header = Header("Teams", "Labs and groups, with their people, projects and keys", actions=actions)
    return show(request, "teams", header, **_team_listing(request, Q()))


@page
def team_detail(request: PageRequest, name: str) -> HttpResponse:
    actor, team = request.actor, lookups.team(request.actor, name)
    form = NodeSearch(request.GET)
    projects = paged(request, form.narrow(team.projects.order_by("name"), "name"))
    keys = _counts(Key.objects.visible_to(actor).live().filter(project__in=list(projects)), "project")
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
        **budgets_on(actor, team),
    )


@page
def project_detail(request: PageRequest, team: str, name: str) -> HttpResponse:
    actor, project = request.actor, lookups.project(request.actor, team, name)
    context = budgets_on(actor, project) | key_listing(request, Q(project=project))
    return show(request, "project", header_of(actor, project), project=project, **context)


@page
def new_org(request: PageRequest) -> HttpResponse:
    require(rights.may_manage_orgs(request.actor), "create organisations")
    form = bind(request, NameForm)
    if form.is_valid():
        with errors_on(form):
            org = tree.create_org(request.actor, form.cleaned_data["name"])
            return done(request, f"{org} is created. Next, add its admin and its teams.", org)
    note = "It only borrows idle capacity until the configuration file gives it a share."
    return ask(
        request, form, "New organisation", Link("Organisations", url("orgs")), "Create organisation", note
    )


@page
def new_team(request: PageRequest) -> HttpResponse:
    homes = {org.name: org for org in rights.orgs_for_new_teams(request.actor)}
    require(bool(homes), "create teams")
    form = bind(request, TeamForm, org=request.GET.get("org"))
    form.choose_from("org", zip(homes, homes, strict=True))
    if form.is_valid():
        with errors_on(form):
            team = tree.create_team(request.actor, homes[form.cleaned_data["org"]], form.cleaned_data["name"])
            return done(request, f"{team} is created. Next, add its people and set its budget.", team)
    return ask(request, form, "New team", Link("Teams", url("teams")), "Create team")


@page
def new_project(request: PageRequest, name: str) -> HttpResponse:
    team, form = lookups.team(request.actor, name), bind(request, NameForm)
    require(rights.may_configure_team(request.actor, team), f"create projects in {team}")
    if form.is_valid():
        with errors_on(form):
            project = tree.create_project(request.actor, team, form.cleaned_data["name"])
            return done(request, f"{project} is created.", project)
    note = "A project groups keys, so that a grant or a course has its own budget and usage."
    return ask(request, form, "New project", team, "Create project", note)


@page
def disable_org(request: PageRequest, name: str) -> HttpResponse:
    org, form = lookups.org(request.actor, name), bind(request, Form)
    require(rights.may_manage_orgs(request.actor), "disable organisations")
    if form.is_valid():
        tree.disable_org(request.actor, org)
        return done(request, f"{org} is disabled.", org)
    effects = [
        f"It disables {counted(org.teams.filter(disabled_at=None).count(), 'team')}.",
        *_ends_with(Q(team__org=org), Q(org=org) | Q(team__org=org)),
    ]
    return confirm(request, form, f"Disable {org}?", org, "Disable organisation", effects)


@page
def disable_team(request: PageRequest, name: str) -> HttpResponse:
    team, form = lookups.team(request.actor, name), bind(request, Form)
    require(rights.may_manage_teams(request.actor, team.org), f"disable {team}")
    if form.is_valid():
        tree.disable_team(request.actor, team)
        return done(request, f"{team} is disabled.", team)
    effects = _ends_with(Q(team=team), Q(team=team))
    return confirm(request, form, f"Disable {team}?", team, "Disable team", effects)


@page
def disable_project(request: PageRequest, team: str, name: str) -> HttpResponse:
    project, form = lookups.project(request.actor, team, name), bind(request, Form)
    require(rights.may_configure_team(request.actor, project.team), f"disable {project}")
    if form.is_valid():
        tree.disable_project(request.actor, project)
        return done(request, f"{project} is disabled.", project.team)
    effects = [f"It stops {counted(project.keys.live().count(), 'key')} at once.", FOR_GOOD]
    return confirm(request, form, f"Disable {project}?", project, "Disable project", effects)


def _ends_with(inside: Q, roles: Q) -> list[str]:
    return [
        f"It disables {counted(Project.objects.filter(inside, disabled_at=None).count(), 'project')}.",
        f"It stops {counted(Key.objects.live().filter(inside).count(), 'key')} at once.",
        f"It removes {counted(RoleBinding.objects.filter(roles).count(), 'role')}.",
        FOR_GOOD,
    ]


def _team_listing(request: PageRequest, within: Q) -> dict[str, Any]:
    actor, form = request.actor, NodeSearch(request.GET)
    visible = Team.objects.visible_to(actor).filter(within).select_related("org").order_by("name")
    listing = paged(request, form.narrow(visible, "name", "org__name"))
    shown = list(listing)
    keys = _counts(Key.objects.visible_to(actor).live().filter(team__in=shown), "team")
    people = _counts(RoleBinding.objects.visible_to(actor).filter(team__in=shown), "team", "user")
    spent = _spent_this_month(Team.objects.readable_by(actor), shown)
    rows = [
        {
            "team": team,
            "keys": keys.get(team.pk, 0),
            "people": people.get(team.pk, 0),
            "spent": spent.get(team.name),
        }
        for team in shown
    ]
    return {"form": form, "listing": listing, "rows": rows}


def _counts(rows: QuerySet[Any], by: str, of: str = "pk") -> dict[int, int]:
    return dict(rows.values_list(by).annotate(Count(of, distinct=True)).order_by())


def _spent_this_month(readable: QuerySet[Any], shown: Sequence[Organisation | Team]) -> dict[str, int]:
    """By name. Those whose spend the actor may not read are left out."""
    scopes = {
        f"{node.kind}:{node}": node.name for node in readable.filter(pk__in=[node.pk for node in shown])
    }
    now = timezone.now()
    days = ScopeSpend.objects.filter(scope__in=scopes, start__gt=now - timedelta(days=now.day))
    spent = dict(days.values_list("scope").annotate(Sum("cost")).order_by())
    return {name: int(spent.get(scope, 0)) for scope, name in scopes.items()}


def _share(org: Organisation) -> float:
    """In per cent."""
    declared = config.current().orgs.get(org.name)
    return float(100 * declared.share) if declared else 0
