"""The dialog that re-enables a disabled entity, or accepts a person's access tokens again."""

from collections.abc import Iterator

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
from llmflow.core import config
from llmflow.leavers import returning

Restorable = Organisation | Team | Project | User | Key

_NOTES = {
    Organisation: "Its teams stay disabled until each is restored, and roles granted by hand do not return.",
    Team: "Its settings and budgets apply again. Its projects, keys and roles granted by hand do not return.",
    Project: "Its budgets apply again. Its keys stay revoked.",
    User: "Their keys, admin tokens and roles granted by hand do not return.",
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
    effects = [_NOTES[type(entity)], *_what_returns(entity)]
    if config.current().jwt_blocks and not isinstance(entity, Key):
        effects.append("Access tokens from before the disabling stay refused.")
    return ask(request, form, f"Restore {name}?", entity, "Restore", effects=effects, ends_nothing=True)


def _what_returns(entity: Restorable) -> Iterator[str]:
    if isinstance(entity, Organisation | Team):
        yield from returning.given_by_groups(entity)
    elif isinstance(entity, User):
        for identity in entity.identities.all():
            yield (
                f"Whoever is {identity} can sign in as them again, or call with a new access token, "
                "and gets the roles that their groups give."
            )
        if hasattr(entity, "provisioned"):
            yield "Their SCIM groups give them roles again, from the next reload or change to those groups."
        for left in entity.offboardings.in_force().select_related("org"):
            yield f"They stay offboarded from {left.org}."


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
