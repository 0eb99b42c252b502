"""The People tab of an organisation or team, and the dialogs that give, change and remove one role."""

from dataclasses import replace
from datetime import UTC

from django.http import HttpResponse

from accounts import held_roles, rights
from accounts.actor import Actor
from accounts.models import Organisation, RoleBinding, Team, User
from accounts.services import roles
from llmflow.console import lookups
from llmflow.console.ui import role_rows
from llmflow.console.ui.dialogs import ask, bind, done, errors_on
from llmflow.console.ui.forms import EditForm, Form, SearchForm
from llmflow.console.ui.leaving import effects_of_losing, known_keys
from llmflow.console.ui.links import Entity, PageLink, url, url_of
from llmflow.console.ui.page_headers import header_of
from llmflow.console.ui.pages import PageRequest, page, paged, show
from llmflow.console.ui.role_forms import RoleForm


class ChangeRoleForm(EditForm, RoleForm):
    pass


@page
def people_of(request: PageRequest, scope: Organisation | Team) -> HttpResponse:
    actor, form = request.actor, SearchForm(request.GET)
    listing = paged(request, role_rows.roles_in(actor, scope, form.narrow(User.objects.all(), "name")))
    with_page = User.objects.visible_to(actor).filter(pk__in=[row.user.pk for row in listing])
    may_add = not scope.disabled and rights.grantable_roles(actor, scope)
    team = scope if isinstance(scope, Team) else None
    return show(
        request,
        "roles",
        header_of(actor, scope),
        form=form,
        listing=listing,
        with_page=set(with_page),
        team=team,
        invited=team.invitations.visible_to(actor).count() if team else 0,
        step=PageLink("Add the first", url_of(scope, "add-people")) if may_add else None,
        may_set_budgets=team and rights.may_set_budget(actor, "user", team),
    )


@page
def grant_gateway_role(request: PageRequest, user: User) -> HttpResponse:
    form = bind(request, RoleForm)
    rights.require(bool(rights.grantable_roles(request.actor, None)), "grant roles on the whole gateway")
    form.offer(request.actor, None)
    if form.is_valid():
        with errors_on(form):
            roles.grant_role(request.actor, user, form.cleaned_data["role"])
            return done(request, "The role is granted.", user)
    return ask(request, form, "Grant a gateway role", user, "Grant role", "It covers every organisation.")


@page
def change_role(request: PageRequest, number: int) -> HttpResponse:
    actor, held = request.actor, _granted_by_hand(request.actor, number, "change")
    form = bind(
        request, ChangeRoleForm, role=held.role, ends_at=held.ends_at and held.ends_at.astimezone(UTC).date()
    )
    form.offer(actor, held.scope)
    if form.is_valid():
        with errors_on(form):
            roles.change_role(actor, held, **form.changes)
            return done(
                request, "The role is changed." if form.changes else "Nothing changed.", _next(actor, held)
            )
    notes = [*_own_loss(actor, held), "Keys that need the old role are suspended."]
    title = f"Change the role of {held.user}"
    return ask(request, form, title, held.scope or held.user, "Save", " ".join(notes))


@page
def remove_role(request: PageRequest, number: int) -> HttpResponse:
    actor, form = request.actor, bind(request, Form)
    held = _granted_by_hand(actor, number, "remove")
    user, scope = held.user, held.scope
    losses, still_known = effects_of_losing(actor, held)
    what = f"{held.get_role_display().lower()} of {scope or 'the gateway'}"
    same = [row for row in role_rows.roles_of(actor, user) if (row.role, row.scope) == (held.role, scope)]
    other_source = next((row.source for row in same if row.number != held.pk), "")
    stays = other_source and f"{user} stays {what}, since {other_source} gives that role too."
    if form.is_valid():
        with errors_on(form):
            roles.remove_role(actor, user, held.role, scope)
            if user != actor.user and still_known.exists():
                message = f"The role is removed. Now rotate the keys whose secret {user} was given."
                return done(request, message, url("keys", state="known"))
            return done(request, stays or "The role is removed.", _next(actor, held))
    effects = [stays] if stays else [f"{user} is no longer {what}.", *_own_loss(actor, held)]
    known = known_keys(actor, still_known)
    title, under = "Remove this role?", scope or user
    return ask(request, form, title, under, "Remove role", effects=effects + losses, **known)


def _granted_by_hand(actor: Actor, number: int, verb: str) -> RoleBinding:
    by_hand = RoleBinding.objects.visible_to(actor).in_force().filter(source=roles.MANUAL)
    held = lookups.one_of(by_hand, pk=number)
    rights.require(rights.may_grant(actor, held.role, held.scope), f"{verb} {held}")
    return held


def _own_loss(actor: Actor, held: RoleBinding) -> list[str]:
    if held.user != actor.user or held.role not in held_roles.ADMIN_ROLES:
        return []
    scoped = (held.role, held.org.name if held.org else "", held.team.name if held.team else "")
    without = replace(actor, roles=actor.roles - {scoped})
    if rights.may_grant(without, held.role, held.scope):
        return []
    helper = "another admin" if held.scope else "another gateway admin or the operator"
    return [f"This is your own admin role. If you give it up, only {helper} can give it back."]


def _next(actor: Actor, held: RoleBinding) -> Entity | str:
    """Someone who gave up their own role may no longer see where it was."""
    if held.user == actor.user:
        return url("overview")
    return url_of(held.scope, "people") if held.scope else held.user
