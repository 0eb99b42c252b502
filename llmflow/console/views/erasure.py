"""The dialogs that download what is held about a person, and erase it."""

from django import forms
from django.http import HttpResponse, HttpResponseBase

from accounts.models import Key, User
from accounts.services import people
from llmflow.console.ui.dialogs import ask, bind, counted, done, errors_on
from llmflow.console.ui.forms import Form
from llmflow.console.ui.leaving import known_keys
from llmflow.console.ui.pages import PageRequest, page
from llmflow.core.spelling import are_alike
from llmflow.leavers import download, erasure


class ErasureForm(Form):
    name = forms.CharField(
        label="Type their name to confirm", widget=forms.TextInput({"autocomplete": "off"})
    )


@page
def download_person(request: PageRequest, user: User) -> HttpResponseBase:
    download.check_may_download(request.actor, user)
    if request.method == "POST":
        return download.download(request, request.actor, user)
    note = (
        "One JSON file with the account, addresses, identities, roles, keys, budgets, usage and audit "
        "entries, from every organisation. It holds no secret, prompt or answer."
    )
    return ask(request, Form(), f"Download what is held about {user}", user, "Download", note)


@page
def erase(request: PageRequest, user: User) -> HttpResponse:
    erasure.check_may_erase(request.actor, user)
    form = bind(request, ErasureForm)
    if form.is_valid():
        with errors_on(form):
            people.check_not_erased(user)
            if not are_alike(form.cleaned_data["name"], user.name):
                raise forms.ValidationError({"name": f"Type {user} to erase them."})
            erasure.erase(request.actor, user)
            return done(request, f"The person is erased. Their usage now stands under {user}.", user)
    effects = [
        "This cannot be undone. Download their data first if they have asked for it.",
        f"It disables them in every organisation, and revokes {counted(user.keys.live().count(), 'key')}.",
        "It deletes their addresses, identities, sessions, invitations and waiting mail, and what SCIM sent.",
        "A label replaces their name everywhere, the audit log included. Usage totals stay as they are.",
        "The gateway will not know them again. If their identity provider still vouches for them, their next "
        "sign-in, new access token or SCIM push makes a new person, so remove them there first.",
        "Backups, log files and mail that was sent are not touched.",
    ]
    if left := erasure.namesakes(user):
        effects.append(f"These are named like them and stay: {'; '.join(left)}.")
    known = known_keys(request.actor, Key.objects.known_to(user))
    return ask(request, form, f"Erase {user}?", user, "Erase person", effects=effects, **known)
