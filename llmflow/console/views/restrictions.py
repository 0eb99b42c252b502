"""The dialogs for allowed networks, allowed models and members' limits."""

from django import forms
from django.http import HttpResponse

from accounts import rights
from accounts.models import Key, Organisation, Team
from accounts.services import restrictions
from llmflow.console.ui.dialogs import ask, bind, done, errors_on
from llmflow.console.ui.forms import Form, LimitField, ListField
from llmflow.console.ui.pages import PageRequest, page
from proxy import runtime


class AllowlistForm(Form):
    cidrs = ListField(
        "Networks", lines=6, help_text="Addresses or prefixes, such as 192.0.2.0/24. Empty allows all."
    )


class ModelsForm(Form):
    models = forms.MultipleChoiceField(
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="With none ticked, the team may use every model, including those added later.",
    )


class MemberLimitsForm(Form):
    rpm = LimitField("Requests a minute")
    tpm = LimitField("Tokens a minute")
    max_inflight = LimitField("Requests at once")
    max_keys = LimitField("Keys for each member")


@page
def allowlist(request: PageRequest, holder: Organisation | Team | Key) -> HttpResponse:
    rights.require(rights.may_set_allowlist(request.actor, holder), f"set the allowlist of {holder}")
    form = bind(request, AllowlistForm, cidrs="\n".join(holder.allowlist))
    if form.is_valid():
        with errors_on(form):
            cidrs = [cidr for item in form.cleaned_data["cidrs"] for cidr in item.split()]
            restrictions.set_allowlist(request.actor, holder, cidrs)
            return done(request, "The allowlist is saved.", holder)
    note = "A call must pass the lists of its organisation, its team and its key. "
    if request.client_address and not request.client_address.is_unspecified:
        note += f"Your own address is {request.client_address}."
    else:
        note += "Calls that come as yours did match no list until the operator sets trusted_proxies."
    return ask(request, form, "Allowed networks", holder, "Save", note)


@page
def team_models(request: PageRequest, team: Team) -> HttpResponse:
    rights.require(rights.may_configure_team(request.actor, team), f"configure {team}")
    form = bind(request, ModelsForm, models=team.allowed_models)
    form.choose_from(
        "models", {name: name for name in (*runtime.gateway().catalogue.models, *team.allowed_models)}.items()
    )
    if form.is_valid():
        with errors_on(form):
            restrictions.set_models(request.actor, team, form.cleaned_data["models"])
            return done(request, "The model list is saved.", team)
    return ask(request, form, "Allowed models", team, "Save")


@page
def member_limits(request: PageRequest, team: Team) -> HttpResponse:
    rights.require(rights.may_configure_team(request.actor, team), f"configure {team}")
    form = bind(request, MemberLimitsForm, **team.member_limits)
    if form.is_valid():
        with errors_on(form):
            restrictions.set_member_limits(request.actor, team, **form.cleaned_data)
            return done(request, "The members' limits are saved.", team)
    note = (
        "The most that members may give their own keys; empty is no limit. Existing keys come down to these."
    )
    return ask(request, form, "Members' limits", team, "Save", note)
