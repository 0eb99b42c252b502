"""The dialogs that make a key a front end's, and give it a signing secret."""

from django import forms
from django.http import HttpResponse

from accounts import rights
from accounts.models import Key
from accounts.models.keys import Reach
from accounts.services import front_ends
from llmflow.console.ui.dialogs import ask, bind, done, errors_on, show_secret
from llmflow.console.ui.forms import EditForm, Form
from llmflow.console.ui.pages import PageRequest, page

_ACTION = "set up this key for a front end"


class FrontEndForm(EditForm):
    reach = forms.TypedChoiceField(
        label="It may charge calls to",
        coerce=lambda number: Reach(int(number)),
        empty_value=None,
        required=False,
        help_text="Whoever has its secret can spend for all of those people. Rotating it then takes an "
        "admin over all of them.",
    )


@page
def set_up(request: PageRequest, key: Key) -> HttpResponse:
    actor = request.actor
    rights.require(rights.may_set_up_front_end(actor, key), _ACTION)
    form = bind(request, FrontEndForm, reach=key.reach and key.reach.value)
    reaches = [
        (str(each.value), f"Members of {each.label}") for each in front_ends.reaches_for(actor, key.team)
    ]
    form.choose_from("reach", [("", "Nobody else: it is an ordinary key"), *reaches])
    if form.is_valid():
        with errors_on(form):
            if reach := form.changes.get("reach", key.reach):
                front_ends.mark(actor, key, reach)
            else:
                front_ends.unmark(actor, key)
            return done(request, "The key is saved.", key)
    note = (
        "Each person whom a front end such as Open WebUI names gets their own turn, limits and budget. "
        f"Anyone who is not one of these members counts in {key.team}."
    )
    return ask(request, form, "Use for a front end", key, "Save", note)


@page
def new_signing_secret(request: PageRequest, key: Key) -> HttpResponse:
    rights.require(rights.may_set_up_front_end(request.actor, key), _ACTION)
    form = bind(request, Form)
    if form.is_valid():
        with errors_on(form):
            secret = front_ends.new_signing_secret(request.actor, key)
            note = "Give it to Open WebUI as FORWARD_USER_INFO_HEADER_JWT_SECRET."
            return show_secret(request, "The signing secret is ready", key, secret, note)
    effects = [
        "From now on, this key names a person only by a token that is signed with the new secret.",
        "The front end's users are refused until it has that secret.",
    ]
    return ask(request, form, "Make a signing secret?", key, "Make secret", effects=effects)


@page
def remove_signing_secret(request: PageRequest, key: Key) -> HttpResponse:
    rights.require(rights.may_set_up_front_end(request.actor, key), _ACTION)
    form = bind(request, Form)
    if form.is_valid():
        with errors_on(form):
            front_ends.remove_signing_secret(request.actor, key)
            return done(request, "The signing secret is removed.", key)
    effects = [
        "The key's secret alone is then enough to name a person.",
        "The front end's users are refused until it stops signing.",
    ]
    return ask(request, form, "Remove the signing secret?", key, "Remove secret", effects=effects)
