"""The pages and dialogs of organisations, teams and projects."""

from django import forms
from django.db.models import Q
from django.http import HttpResponse

from accounts import rights
from accounts.models import Key, Organisation, Project, RoleBinding, Team
from accounts.services import restrictions, tree
from llmflow.console.ui.dialogs import ask, bind, confirm, counted, done, errors_on
from llmflow.console.ui.forms import Form, StateSearch
from llmflow.console.ui.gauges import budget_panel
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader, header_of
from llmflow.console.ui.pages import PageRequest, page, paged, show
from llmflow.console.ui.tables import count_by, key_table, spent_this_month, team_table
from llmflow.core import config
from llmflow.core.config.values import NAME_RULE

DISABLING_NOTE = "Usage and history are kept. Restoring it brings back no key and no role."


class NameForm(Form):
    name = forms.CharField(max_length=64, help_text=f"Use {NAME_RULE}. It cannot be changed later.")


class TeamForm(NameForm):
    org = forms.ChoiceField(label="Organisation")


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
def org_detail(request: PageRequest, org: Organisation) -> HttpResponse:
    actor = request.actor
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
def disable_org(request: PageRequest, org: Organisation) -> HttpResponse:
    rights.require(rights.may_manage_orgs(request.actor), "disable organisations")
    if request.method == "POST":
        tree.disable_org(request.actor, org)
        return done(request, f"{org} is disabled.", org)
    effects = [
        f"It disables {counted(org.teams.filter(disabled_at=None).count(), 'team')}.",
        *_effects_of_disabling(Q(team__org=org), Q(org=org) | Q(team__org=org)),
    ]
    return confirm(request, f"Disable {org}?", org, "Disable organisation", effects)


@page
def teams(request: PageRequest) -> HttpResponse:
    may_create = rights.orgs_for_new_teams(request.actor).exists()
    actions = [PageLink("New team", url("new-team"), "primary")] * may_create
    header = PageHeader("Teams", "Labs and groups, with their people, projects and keys", actions=actions)
    return show(request, "teams", header, **team_table(request, Q()))


@page
def team_detail(request: PageRequest, team: Team) -> HttpResponse:
    actor = request.actor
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
        exceptions=restrictions.exceptions(team).visible_to(actor).count(),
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
def disable_team(request: PageRequest, team: Team) -> HttpResponse:
    rights.require(rights.may_manage_teams(request.actor, team.org), f"disable {team}")
    if request.method == "POST":
        tree.disable_team(request.actor, team)
        return done(request, f"{team} is disabled.", team)
    effects = _effects_of_disabling(Q(team=team), Q(team=team))
    return confirm(request, f"Disable {team}?", team, "Disable team", effects)


@page
def project_detail(request: PageRequest, project: Project) -> HttpResponse:
    actor = request.actor
    context = budget_panel(actor, project) | key_table(request, Q(project=project))
    return show(request, "project", header_of(actor, project), project=project, **context)


@page
def new_project(request: PageRequest, team: Team) -> HttpResponse:
    form = bind(request, NameForm)
    rights.require(rights.may_configure_team(request.actor, team), f"create projects in {team}")
    if form.is_valid():
        with errors_on(form):
            project = tree.create_project(request.actor, team, form.cleaned_data["name"])
            return done(request, f"{project} is created.", project)
    note = "A project groups keys, so that a grant or a course has its own budget and usage."
    return ask(request, form, "New project", team, "Create project", note)


@page
def disable_project(request: PageRequest, project: Project) -> HttpResponse:
    rights.require(rights.may_configure_team(request.actor, project.team), f"disable {project}")
    if request.method == "POST":
        tree.disable_project(request.actor, project)
        return done(request, f"{project} is disabled.", project.team)
    effects = [f"It stops {counted(project.keys.live().count(), 'key')} at once.", DISABLING_NOTE]
    return confirm(request, f"Disable {project}?", project, "Disable project", effects)


def _effects_of_disabling(inside: Q, roles: Q) -> list[str]:
    return [
        f"It disables {counted(Project.objects.filter(inside, disabled_at=None).count(), 'project')}.",
        f"It stops {counted(Key.objects.live().filter(inside).count(), 'key')} at once.",
        f"It removes {counted(RoleBinding.objects.filter(roles).count(), 'role')}.",
        DISABLING_NOTE,
    ]


def _share_percent(org: Organisation) -> float:
    declared = config.current().orgs.get(org.name)
    return float(100 * declared.share) if declared else 0
