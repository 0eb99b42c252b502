"""One project's page, and the dialogs that create and disable projects."""

from django.db.models import Q
from django.http import HttpResponse

from accounts import rights
from accounts.services import tree
from llmflow.console import lookups
from llmflow.console.ui.dialogs import DISABLING_NOTE, ask, bind, confirm, counted, done, errors_on
from llmflow.console.ui.forms import Form, NameForm
from llmflow.console.ui.gauges import budget_panel
from llmflow.console.ui.page_headers import header_of
from llmflow.console.ui.pages import PageRequest, page, show
from llmflow.console.ui.tables import key_table


@page
def project_detail(request: PageRequest, team: str, name: str) -> HttpResponse:
    actor, project = request.actor, lookups.project(request.actor, team, name)
    context = budget_panel(actor, project) | key_table(request, Q(project=project))
    return show(request, "project", header_of(actor, project), project=project, **context)


@page
def new_project(request: PageRequest, name: str) -> HttpResponse:
    team, form = lookups.team(request.actor, name), bind(request, NameForm)
    rights.require(rights.may_configure_team(request.actor, team), f"create projects in {team}")
    if form.is_valid():
        with errors_on(form):
            project = tree.create_project(request.actor, team, form.cleaned_data["name"])
            return done(request, f"{project} is created.", project)
    note = "A project groups keys, so that a grant or a course has its own budget and usage."
    return ask(request, form, "New project", team, "Create project", note)


@page
def disable_project(request: PageRequest, team: str, name: str) -> HttpResponse:
    project, form = lookups.project(request.actor, team, name), bind(request, Form)
    rights.require(rights.may_configure_team(request.actor, project.team), f"disable {project}")
    if form.is_valid():
        tree.disable_project(request.actor, project)
        return done(request, f"{project} is disabled.", project.team)
    effects = [f"It stops {counted(project.keys.live().count(), 'key')} at once.", DISABLING_NOTE]
    return confirm(request, form, f"Disable {project}?", project, "Disable project", effects)
