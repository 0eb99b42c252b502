"""The list of people, one person's page, and their dialogs."""

from django import forms
from django.db.models import Q
from django.http import HttpResponse

from accounts import rights
from accounts.identity import claims_seen, reused_names
from accounts.models import Address, AdminToken, Key, Offboarding, User
from accounts.services import people, tokens
from accounts.services.base import locked_transaction
from llmflow.console import lookups
from llmflow.console.ui import role_rows
from llmflow.console.ui.dialogs import ask, bind, counted, done, errors_on
from llmflow.console.ui.forms import Form, StateSearch
from llmflow.console.ui.gauges import gauges_of
from llmflow.console.ui.leaving import known_keys, tokens_made_by
from llmflow.console.ui.links import PageLink, url, url_of
from llmflow.console.ui.page_headers import PageHeader, header_of
from llmflow.console.ui.pages import PER_PAGE, PageRequest, page, paged, show
from llmflow.console.ui.tables import key_table
from llmflow.console.views.identities import identities_of


class PersonForm(Form):
    name = forms.CharField(
        max_length=128,
        help_text="Use their e-mail address if you can: a sign-in can prove that, but not a login.",
    )


@page
def everyone(request: PageRequest) -> HttpResponse:
    actor, form = request.actor, StateSearch(request.GET)
    visible = User.objects.visible_to(actor)
    listing = paged(request, form.narrow(visible, "name", "folded_name").order_by("name"))
    roles = role_rows.roles_of(actor, *listing)
    for person in listing:
        # A role that has two sources is named once.
        person.roles = list({str(row): row for row in roles if row.user == person}.values())
    actions = [PageLink("New person", url("new-person"), "primary")] * rights.may_create_users(actor)
    actions += [PageLink("Link requests", url("link-requests"))] * actor.sees_everything
    actions += [PageLink("Sign-ins", url("sign-ins"))] * claims_seen.may_see_any(actor)
    header = PageHeader("People", "To add several at once, open their team", actions=actions)
    return show(request, "people", header, form=form, listing=listing)


@page
def person_detail(request: PageRequest, user: User) -> HttpResponse:
    actor = request.actor
    offboardings = Offboarding.objects.visible_to(actor).in_force().filter(user=user).select_related("org")
    own_tokens = (
        AdminToken.objects.visible_to(actor).live().filter(user=user).select_related("user", "created_by")
    )
    return show(
        request,
        "person",
        header_of(actor, user),
        person=user,
        erasure=(erasure := getattr(user, "erasure", None)),
        may_download=rights.may_download_person(actor, user),
        may_erase=rights.may_manage_users(actor) and actor.user != user and not erasure,
        offboardings=[(left, rights.may_offboard(actor, left.org)) for left in offboardings],
        roles=role_rows.roles_of(actor, user),
        address=Address.objects.of([user]).get(user.pk),
        gauges=gauges_of(actor, lookups.budgets(actor).filter(user=user).order_by("pk")[:PER_PAGE]),
        sees_credentials=rights.may_list_credentials(actor, user),
        tokens=[(token, tokens.is_suspended(token)) for token in own_tokens.order_by("-created_at")],
        **known_keys(actor, Key.objects.known_to(user)),
        may_manage_tokens=rights.may_manage_tokens(actor, user),
        **identities_of(actor, user),
        **key_table(request, Q(owner=user)),
    )


@page
def new_person(request: PageRequest) -> HttpResponse:
    rights.require(rights.may_create_users(request.actor), "create users")
    form, links = bind(request, PersonForm), []
    if form.is_valid():
        name = form.cleaned_data["name"]
        # Creating a disabled person restores them, and whoever is linked to them could sign in again.
        if not (leaver := User.objects.named(name).exclude(disabled_at=None).first()):
            with errors_on(form):
                return _created(request, people.create_user(request.actor, name))
        elif rights.may_manage_users(request.actor):
            form.add_error(
                "name", f"This is the name of {leaver}, who was disabled on {leaver.disabled_at:%F}."
            )
            links = [
                PageLink("It is the same person: restore them", url_of(leaver, "restore")),
                PageLink("It is someone else: give them the name", url_of(leaver, "namesake")),
            ]
        else:
            form.add_error(
                "name", "A disabled person has this name. A gateway admin can restore or rename them."
            )
    return ask(request, form, "New person", PageLink("People", url("people")), "Create person", links=links)


@page
def new_namesake(request: PageRequest, leaver: User) -> HttpResponse:
    actor, name, form = request.actor, leaver.name, bind(request, Form)
    rights.require(rights.may_manage_users(actor) and bool(leaver.disabled_at), f"give the name {name} away")
    spare = reused_names.spare_name(leaver, "left-")
    if form.is_valid():
        with errors_on(form), locked_transaction():
            people.rename_user(actor, leaver, spare)
            reused_names.note_former_name(name)
            return _created(request, people.create_user(actor, name))
    note = (
        f"The disabled person is renamed {spare}, and keeps their sign-in and usage. The new one has neither."
    )
    return ask(request, form, f"Create a new {name}?", leaver, "Create person", note)


def _created(request: PageRequest, user: User) -> HttpResponse:
    return done(request, f"{user} is created. Next, add them to a team.", user)


@page
def rename_person(request: PageRequest, user: User) -> HttpResponse:
    rights.require(rights.may_manage_users(request.actor), "rename users")
    form = bind(request, PersonForm, name=user.name)
    if form.is_valid():
        with errors_on(form):
            people.rename_user(request.actor, user, form.cleaned_data["name"])
            return done(request, f"{form.initial['name']} is now {user}.", user)
    return ask(request, form, "Rename", user, "Rename", "They keep their roles, tokens, keys and usage.")


@page
def disable_person(request: PageRequest, user: User) -> HttpResponse:
    rights.require(rights.may_manage_users(request.actor), "disable users")
    if request.method == "POST":
        people.disable_user(request.actor, user)
        return done(request, f"{user} is disabled.", user)
    keys, own_tokens = user.keys.live().count(), user.tokens.live().count()
    effects = [
        "It signs them out everywhere.",
        f"It stops {counted(keys, 'key')} and {counted(own_tokens, 'admin token')} at once.",
        f"It removes {counted(user.bindings.count(), 'role')}.",
    ]
    if made := tokens_made_by(user):
        effects.append(f"It revokes {made}.")
    known = known_keys(request.actor, Key.objects.known_to(user))
    return ask(request, Form(), f"Disable {user}?", user, "Disable person", effects=effects, **known)
