"""The dialogs for allowed networks, allowed models and members' limits."""

from django import forms
from django.http import HttpResponse

from accounts import rights
from accounts.models import Key, Organisation, Team
from accounts.models.keys import Authority
from accounts.services import bounds, keys, restrictions
from llmflow.console.ui.dialogs import ask, bind, counted, done, errors_on
from llmflow.console.ui.forms import EditForm, LimitField, ListField
from llmflow.console.ui.pages import PageRequest, page
from proxy import runtime

LISTED_KEYS = 50


class AllowlistForm(EditForm):
    cidrs = ListField(
        "Networks", lines=6, help_text="Addresses or prefixes, such as 192.0.2.0/24. Empty allows all."
    )


class ModelsForm(EditForm):
    models = forms.MultipleChoiceField(
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="With none ticked, the team may use every model, including those added later.",
    )


class MemberLimitsForm(EditForm):
    rpm = LimitField("Requests a minute")
    tpm = LimitField("Tokens a minute")
    max_inflight = LimitField("Requests at once")
    max_keys = LimitField("Keys for each member")
    exceptions = forms.ChoiceField(
        label="Keys that an admin has allowed more",
        choices={"keep": "Keep them as exceptions", "end": "Bring them down to these limits"},
        required=False,
    )


@page
def allowlist(request: PageRequest, holder: Organisation | Team | Key) -> HttpResponse:
    rights.require(rights.may_set_allowlist(request.actor, holder), f"set the allowlist of {holder}")
    form = bind(request, AllowlistForm, cidrs="\n".join(holder.allowlist))
    if bound := bounds.above(request.actor, holder, "allowlist"):
        form.fields["cidrs"].help_text = f"{bound.describe()} List those, or networks inside them."
    if form.is_valid():
        with errors_on(form):
            cidrs = [cidr for item in form.changes.get("cidrs", holder.allowlist) for cidr in item.split()]
            restrictions.set_allowlist(request.actor, holder, cidrs)
            return done(request, "The allowlist is saved.", holder)
    note = "A call must pass the lists of its organisation, its team and its key. "
    if request.client_address and not request.client_address.is_unspecified:
        note += f"Your own address is {request.client_address}."
    else:
        note += "Calls that come as yours did match no list until the operator sets trusted_proxies."
    return ask(request, form, "Allowed networks", holder, "Save", f"{note} {_binds(request, holder)}")


@page
def allowed_models(request: PageRequest, holder: Team | Key) -> HttpResponse:
    actor, form = request.actor, bind(request, ModelsForm, models=holder.allowed_models)
    offered, note = list(runtime.gateway().catalogue.models), _binds(request, holder)
    if isinstance(holder, Key):
        rights.require(rights.may_edit_key(actor, holder), "edit this key")
        offered = holder.team.allowed_models or offered
        form.fields["models"].help_text = "With none ticked, the key may use every model that its team may."
        if not rights.may_administer_keys(actor, holder.team):
            note = "Once a model is off the list, only the team's admins can put it back."
    else:
        rights.require(rights.may_configure_team(actor, holder), f"configure {holder}")
    offered = [*offered, *holder.allowed_models]
    if bound := restrictions.bound_on_models(actor, holder):
        offered, form.fields["models"].help_text = bound.value, f"{bound.describe()} Tick one or more."
    form.choose_from("models", {name: name for name in offered}.items())
    if form.is_valid():
        with errors_on(form):
            restrictions.set_models(actor, holder, form.changes.get("models", holder.allowed_models))
            return done(request, "The model list is saved.", holder)
    return ask(request, form, "Allowed models", holder, "Save", note)


@page
def member_limits(request: PageRequest, team: Team) -> HttpResponse:
    rights.require(rights.may_configure_team(request.actor, team), f"configure {team}")
    actor, form = request.actor, bind(request, MemberLimitsForm, **team.member_limits)
    for name in restrictions.MEMBER_LIMITS:
        empty = f"Empty is {keys.DEFAULT_MAX_KEYS}." if name == "max_keys" else "Empty is no limit."
        bound = bounds.above(actor, team, name)
        form.fields[name].help_text = f"{bound.describe()} Empty gives that." if bound else empty
    granted = restrictions.granted_keys(team).select_related("owner").order_by("owner__name", "pk")
    if not (count := granted.count()):
        del form.fields["exceptions"]
    if form.is_valid():
        with errors_on(form):
            is_ending = form.changes.pop("exceptions", "") == "end"
            restrictions.change_member_limits(actor, team, **form.changes)
            if is_ending:
                restrictions.end_exceptions(actor, team)
            left = restrictions.exceptions(team).count()
            but = f" {counted(left, 'key stays', 'keys stay')} above them." if left else ""
            return done(request, f"The members' limits are saved.{but}", team)
    note = "For each member, over all their keys in the team together. Existing keys come down to these."
    listed = {"granted": granted[:LISTED_KEYS], "more_granted": max(0, count - LISTED_KEYS)}
    return ask(request, form, "Members' limits", team, "Save", f"{note} {_binds(request, team)}", **listed)


def _binds(request: PageRequest, holder: bounds.Holder) -> str:
    binds = bounds.authority(request.actor, holder) > Authority.TEAM
    return "Admins below you can tighten what you save here, and never lift it." if binds else ""
