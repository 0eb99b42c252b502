"""Links a person to their account at an identity provider, and unlinks them."""

from typing import Any

from django import forms
from django.http import HttpResponse

from accounts import provider_blocks, rights
from accounts.actor import Actor
from accounts.identity import link_requests, linking
from accounts.identity.subjects import MAX_SUBJECT_LENGTH
from accounts.models import User
from accounts.services import people
from llmflow.console.ui.dialogs import ask, bind, confirm, done, errors_on
from llmflow.console.ui.forms import Form
from llmflow.console.ui.pages import PageRequest, page


class IdentityForm(Form):
    issuer = forms.ChoiceField(label="Provider")
    subject = forms.CharField(
        max_length=MAX_SUBJECT_LENGTH, help_text="The provider's lasting ID for them, exactly."
    )


def identities_of(actor: Actor, user: User) -> dict[str, Any]:
    """What the template console/parts/identities.html needs."""
    linked = list(user.identities.order_by("created_at"))
    may_change = rights.may_manage_users(actor)
    return {
        "identities": linked,
        "may_link": may_change
        and provider_blocks.orgs_by_issuer().keys() - {identity.issuer for identity in linked},
        "may_unlink": may_change and linked,
        "may_confirm_name": may_change,
        "link_requests": link_requests.waiting_for(actor).filter(user=user) if may_change else (),
    }


@page
def link_identity(request: PageRequest, user: User) -> HttpResponse:
    form = bind(request, IdentityForm)
    rights.require(rights.may_manage_users(request.actor), "link users")
    form.choose_from("issuer", [(issuer, issuer) for issuer in sorted(provider_blocks.orgs_by_issuer())])
    if form.is_valid():
        with errors_on(form):
            linking.link(request.actor, user, **form.cleaned_data)
            return done(request, f"{user} is linked.", user)
    note = f"That account will sign in as {user}, whatever it is called there."
    return ask(request, form, "Link to an identity provider", user, "Link", note)


@page
def unlink_identities(request: PageRequest, user: User) -> HttpResponse:
    rights.require(rights.may_manage_users(request.actor), "unlink users")
    if request.method == "POST":
        linking.unlink(request.actor, user)
        return done(request, f"{user} is unlinked.", user)
    effects = [
        "It ends their single sign-on sessions.",
        "It revokes their tokens and their own keys, since the address may be someone else's."
        if user.name_is_unproven
        else "They keep their roles, tokens and keys.",
        "The next account to be linked needs proof, as a first does.",
    ]
    return confirm(request, f"Unlink {user}?", user, "Unlink", effects)


@page
def confirm_name(request: PageRequest, user: User) -> HttpResponse:
    rights.require(rights.may_manage_users(request.actor), "confirm names")
    if request.method == "POST":
        people.confirm_name(request.actor, user)
        return done(request, f"The name {user} is confirmed.", user)
    effects = [
        f"Roles and keys that are meant for {user} will go to whoever signs in to this account.",
        *(
            f"That is {identity}, whose verified address is {identity.address or 'not known'}."
            for identity in user.identities.order_by("created_at")
        ),
        "If the address is someone else's, rename this person instead.",
    ]
    return confirm(request, f"Is {user} this person's own address?", user, "Confirm name", effects)
