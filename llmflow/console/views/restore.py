"""The dialog that re-enables a disabled entity, or accepts a person's access tokens again."""

from django.http import HttpResponse

from accounts import rights
from accounts.actor import Actor
from accounts.identity import synthetic_keys
from accounts.models import Key, Organisation, Project, Team, User
from accounts.services import people, tree
from llmflow.console.ui.dialogs import ask, bind, done, errors_on
from llmflow.console.ui.forms import Form
from llmflow.console.ui.links import has_ended, name_of
from llmflow.console.ui.pages import PageRequest, page

Restorable = Organisation | Team | Project | User | Key

_NOTES = {
    Organisation: "Its teams stay disabled until each is restored, and its roles must be granted again.",
    Team: "Its settings and budgets apply again. It comes back without people, projects or keys.",
    Project: "Its budgets apply again. Its keys stay revoked.",
    User: "They come back without roles, keys or admin tokens.",
    Key: "Calls with its owner's access tokens are accepted again at once.",
}


@page
def restore(request: PageRequest, entity: Restorable) -> HttpResponse:
    name, form = name_of(entity), bind(request, Form)
    allowed = has_ended(entity) and rights.may_restore(request.actor, entity)
    rights.require(allowed, f"restore {name}, or it is in service already")
    if form.is_valid():
        with errors_on(form):
            _restore(request.actor, entity)
            return done(request, f"Restored {name}.", entity)
    return ask(request, form, f"Restore {name}?", entity, "Restore", _NOTES[type(entity)])


def _restore(actor: Actor, entity: Restorable) -> None:
    """The services restore a disabled entity when they are asked to create one with its name."""
    match entity:
        case Organisation():
            tree.create_org(actor, entity.name)
        case Team():
            tree.create_team(actor, entity.org, entity.name)
        case Project():
            tree.create_project(actor, entity.team, entity.name)
        case User():
            people.create_user(actor, entity.name)
        case _:
            synthetic_keys.restore_key(actor, entity)
