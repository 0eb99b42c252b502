"""The dialogs that take a person out of one organisation, and let them back in."""

from collections.abc import Iterator

from django import forms
from django.db.models import QuerySet
from django.http import HttpResponse

from accounts import rights
from accounts.actor import Actor
from accounts.models import Organisation, User
from accounts.roles import Role
from accounts.services import offboarding
from llmflow.console import lookups
from llmflow.console.ui.dialogs import ask, bind, counted, done, errors_on
from llmflow.console.ui.forms import Form
from llmflow.console.ui.leaving import MAX_LISTED, known_keys, some_of
from llmflow.console.ui.links import name_of, url
from llmflow.console.ui.pages import PageRequest, page
from llmflow.leavers import returning


class OrgChoice(Form):
    org = forms.ChoiceField(label="Organisation")


@page
def offboard(request: PageRequest, user: User) -> HttpResponse:
    offered = rights.orgs_for_offboarding(request.actor, user)
    rights.require(offered.exists(), f"offboard {user}, or they are offboarded already")
    if not (org := _chosen(request, offered)):
        choice = OrgChoice()
        choice.choose_from("org", offered.values_list("name", "name"))
        return ask(request, choice, f"Offboard {user}", user, "See what stops", method="get")
    form = bind(request, Form)
    if form.is_valid():
        with errors_on(form):
            offboarding.offboard(request.actor, user, org)
            is_self = request.actor.user == user
            return done(request, f"{user} is offboarded from {org}.", url("overview") if is_self else user)
    ties = offboarding.ties_of(user, org)
    effects = list(_effects(request.actor, user, org, ties))
    known = known_keys(request.actor, ties.known_keys)
    return ask(request, form, f"Offboard {user} from {org}?", user, "Offboard", effects=effects, **known)


@page
def readmit(request: PageRequest, user: User) -> HttpResponse:
    org = lookups.org(request.actor, request.GET.get("org", "").replace("\0", ""))
    rights.require(rights.may_offboard(request.actor, org), f"readmit people to {org}")
    form = bind(request, Form)
    if form.is_valid():
        with errors_on(form):
            returning.readmit(request.actor, user, org)
            return done(request, f"{user} is readmitted to {org}.", user)
    effects = [
        f"Their groups at the identity provider, and in SCIM, give them roles in {org} again at once.",
        "They can be added to teams again. Access tokens from before the offboarding stay refused.",
        "Their keys stay revoked, and roles that were granted by hand must be granted again.",
    ]
    return ask(
        request, form, f"Readmit {user} to {org}?", user, "Readmit", effects=effects, ends_nothing=True
    )


def _chosen(request: PageRequest, offered: QuerySet[Organisation]) -> Organisation | None:
    """A form is accepted only for the organisation that its address names, or the only one on offer."""
    if name := request.GET.get("org"):
        return lookups.one_of(offered, name=name.replace("\0", ""))
    return offered.get() if offered.count() == 1 else None


def _effects(actor: Actor, user: User, org: Organisation, ties: offboarding.Ties) -> Iterator[str]:
    if actor.user == user:
        yield f"This is you. Only another admin can let you back into {org}."
    if total := ties.stored_roles.count():
        stored = ties.stored_roles.select_related("org", "team").order_by("pk")[:MAX_LISTED]
        named = [f"{held.get_role_display().lower()} of {held.scope}" for held in stored]
        yield f"It removes {counted(total, 'role')}: {some_of(named, total)}."
    if total := len(ties.group_roles):
        named = [f"{Role(role).label.lower()} of {team or org}" for role, _, team in ties.group_roles]
        yield f"It ends {counted(total, 'role')} from their groups: {some_of(named, total)}."
    if total := ties.keys.count():
        own = ties.keys.select_related("team").order_by("created_at")[:MAX_LISTED]
        named = [f"{name_of(key)} in {key.team}" for key in own]
        yield f"It revokes {counted(total, 'key')} for good, and ends their calls: {some_of(named, total)}."
    if ties.synthetic_keys.exists():
        yield f"Their access tokens stop working in {org}."
    if total := ties.invitations.count():
        yield f"It withdraws {counted(total, 'invitation')} to them or from them."
    yield f"No group, SCIM or team admin can bring them back, until an admin of {org} readmits them."
    yield "They keep their sign-in, their past usage, and whatever they have in other organisations."
    if any(role.role == Role.PROXY_ADMIN for role in Actor.for_user(user).roles):
        yield f"They are a gateway admin, so they can still administer {org}."
