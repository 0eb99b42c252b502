"""The People tab of an organisation or team, and the dialogs that give and remove roles."""

from collections.abc import Iterable

from django import forms
from django.db.models import Q
from django.http import HttpResponse

from accounts import rights
from accounts.models import Organisation, RoleBinding, Team, User
from accounts.roles import Role
from accounts.services import roles
from llmflow.console import lookups
from llmflow.console.ui.dialogs import ask, bind, counted, done, errors_on
from llmflow.console.ui.forms import Form, SearchForm
from llmflow.console.ui.leaving import effects_of_losing, known_keys
from llmflow.console.ui.links import PageLink, url, url_of
from llmflow.console.ui.page_headers import header_of
from llmflow.console.ui.pages import PageRequest, page, paged, show
from llmflow.console.ui.pasted_names import listed, names_in
from llmflow.console.ui.tables import role_rows
from llmflow.core.spelling import fold

_MEANINGS = {
    Role.MEMBER: "creates and uses their own keys",
    Role.VIEWER: "reads everything here, and changes nothing",
    Role.TEAM_ADMIN: "manages the team's people, projects and keys",
    Role.ORG_ADMIN: "manages teams, their people and their budgets",
    Role.PROXY_VIEWER: "reads everything in every organisation",
    Role.PROXY_ADMIN: "may do all that the master key may",
}


class RoleForm(Form):
    role = forms.ChoiceField()

    def offer(self, grantable: Iterable[Role]) -> None:
        self.choose_from("role", [(role.value, f"{role.label}: {_MEANINGS[role]}") for role in grantable])


class AddPeopleForm(RoleForm):
    names = forms.CharField(
        max_length=100_000,
        widget=forms.Textarea({"rows": 8}),
        help_text="Logins or addresses: lines, commas, semicolons, a spreadsheet column or a mail's To line.",
    )

    field_order = ["names"]

    def clean_names(self) -> list[str]:
        return names_in(self.cleaned_data["names"])


@page
def people_of(request: PageRequest, scope: Organisation | Team) -> HttpResponse:
    actor, form = request.actor, SearchForm(request.GET)
    held = RoleBinding.objects.visible_to(actor).filter(Q((scope.kind, scope))).order_by("user__name", "role")
    listing = paged(
        request, form.narrow(held.select_related("user", "org", "team__org"), "user__name", "role")
    )
    may_add = not scope.disabled and rights.grantable_roles(actor, scope)
    return show(
        request,
        "roles",
        header_of(actor, scope),
        form=form,
        listing=listing,
        roles=role_rows(actor, listing),
        step=PageLink("Add the first", url_of(scope, "add-people")) if may_add else None,
        may_set_budgets=isinstance(scope, Team) and rights.may_set_budget(actor, "user", scope),
    )


@page
def add_people(request: PageRequest, scope: Organisation | Team) -> HttpResponse:
    actor, form = request.actor, bind(request, AddPeopleForm)
    grantable = rights.grantable_roles(actor, scope)
    rights.require(bool(grantable), f"add people to {scope}")
    form.offer(grantable)
    if form.is_valid():
        with errors_on(form, {"name": "names", "user": "names"}):
            names, role = form.cleaned_data["names"], Role(form.cleaned_data["role"])
            if not rights.may_create_users(actor):
                _refuse_unknown(names)
            created = roles.grant_to_all(actor, names, role, scope)
            added = f"Added {counted(len(names), 'person', 'people')} as {role.label.lower()}"
            new = f", {created} new to the gateway" if created else ""
            return done(request, f"{added}{new}.", url_of(scope, "people"))
    return ask(request, form, f"Add people to {scope}", scope, "Add people")


@page
def grant_gateway_role(request: PageRequest, user: User) -> HttpResponse:
    form = bind(request, RoleForm)
    grantable = rights.grantable_roles(request.actor, None)
    rights.require(bool(grantable), "grant roles on the whole gateway")
    form.offer(grantable)
    if form.is_valid():
        with errors_on(form):
            roles.grant_role(request.actor, user, form.cleaned_data["role"])
            return done(request, "The role is granted.", user)
    return ask(request, form, "Grant a gateway role", user, "Grant role", "It covers every organisation.")


@page
def remove_role(request: PageRequest, number: int) -> HttpResponse:
    actor, form = request.actor, bind(request, Form)
    held = lookups.one_of(RoleBinding.objects.visible_to(actor), pk=number)
    user, scope = held.user, held.scope
    rights.require(rights.may_grant(actor, held.role, scope), f"remove {held}")
    losses, still_known = effects_of_losing(actor, held)
    if form.is_valid():
        with errors_on(form):
            roles.remove_role(actor, user, held.role, scope)
            # Someone who gave up their own role may no longer see where it was.
            then = url("overview") if user == actor.user else url_of(scope, "people") if scope else user
            if user != actor.user and still_known.exists():
                message = f"The role is removed. Now rotate the keys whose secret {user} was given."
                return done(request, message, url("keys", state="known"))
            return done(request, "The role is removed.", then)
    effects = [f"{user} is no longer {held.get_role_display().lower()} of {scope or 'the gateway'}."]
    effects += losses
    known = known_keys(actor, still_known)
    return ask(request, form, "Remove this role?", scope or user, "Remove role", effects=effects, **known)


def _refuse_unknown(names: list[str]) -> None:
    known = {fold(user.name) for user in User.objects.named_any(names)}
    if unknown := [name for name in names if fold(name) not in known]:
        remedy = "Check the spelling, or ask an admin of your organisation to add them."
        raise forms.ValidationError({"names": f"The gateway does not know {listed(unknown)}. {remedy}"})
