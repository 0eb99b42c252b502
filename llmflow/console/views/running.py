"""The page of running and waiting requests and of the heaviest users, and the dialog that cancels one."""

from typing import Any

from django import forms
from django.http import Http404, HttpResponse, QueryDict

from accounts import rights
from accounts.actor import Actor
from accounts.models import Key, Names, Team, User
from budgets.reports.last_minutes import MINUTES
from llmflow.console import lookups
from llmflow.console.ui.dialogs import ask, bind, done
from llmflow.console.ui.forms import FilterForm, Form
from llmflow.console.ui.links import PageLink, name_of, state_of, url
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, page, show
from llmflow.console.ui.template_filters import duration
from proxy.http import cancelling
from proxy.http.activity import activity_seen_by, selection_for
from proxy.pipeline.census import STATES, SeenRequest, Sender

LISTED = 50


class RunningFilter(FilterForm):
    state = forms.ChoiceField(choices={"": "Any"} | {each: each.title() for each in STATES}, required=False)
    team = forms.CharField(required=False, max_length=200)
    user = forms.CharField(label="Person", required=False, max_length=320)
    key = forms.CharField(label="Key ID", required=False, max_length=200)
    model = forms.CharField(required=False, max_length=200)


def activity_for_display(actor: Actor, query: QueryDict) -> dict[str, Any]:
    form = RunningFilter(query)
    if not form.is_valid():
        return {"form": form}
    seen, state = activity_seen_by(actor, LISTED, **form.cleaned_data), form.cleaned_data["state"]
    key_ids = {each.key for each in seen.requests}.union(*(user.keys for user in seen.heaviest))
    keys = lookups.keys(actor).in_bulk(key_ids)
    teams = Team.objects.select_related("org").in_bulk(
        {each.team for each in seen.requests}, field_name="name"
    )

    def may_cancel(each: SeenRequest) -> bool:
        return each.team in teams and rights.may_cancel_request(actor, teams[each.team], each.user_id)

    return {
        "form": form,
        "seen": seen,
        "minutes": MINUTES,
        "is_narrowed": any(form.cleaned_data.values()),
        "matching": seen.counts[state] if state else sum(seen.counts.values()),
        "requests": [
            (each, seen.people.get(each.user_id), keys.get(each.key), may_cancel(each))
            for each in seen.requests
        ],
        "heaviest": [
            (
                user,
                seen.people.get(user.user_id),
                [(key_id, keys.get(key_id), _may_stop(actor, keys.get(key_id))) for key_id in user.keys],
            )
            for user in seen.heaviest
        ],
    }


@page
def running(request: PageRequest) -> HttpResponse:
    context = activity_for_display(request.actor, request.GET)
    header = PageHeader(
        "Running",
        "What is running or waiting now. Prompts and answers are never shown.",
        actions=[PageLink("Past requests", url("requests"))],
    )
    return show(request, "running", header, 400 if context["form"].errors else 200, **context)


@page
def cancel(request: PageRequest, name: str) -> HttpResponse:
    form, back = bind(request, Form), PageLink("Running", url("running"))
    try:
        found = _request_to_cancel(request.actor, name)
        if form.is_valid():
            was_open = cancelling.cancel_request(request.actor, found)
            return done(request, "The request is cancelled." if was_open else "It had just ended.", back.url)
    except cancelling.ReplicaMissing as error:
        return show(request, "refusal", PageHeader("A replica does not answer"), 503, reason=str(error))
    effects = [
        "Its client gets an error that tells it not to send the request again.",
        "What it has produced so far is charged.",
        "The key's other requests go on, and it can send new ones.",
    ]
    key = lookups.keys(request.actor).filter(pk=found.key).first()
    person = User.objects.filter(pk=found.user_id).first()
    note = (
        f"{found.id} is {found.state}. It was sent to {found.model} {duration(found.age_ms)} ago with key "
        f"{name_of(key) if key else found.key}, for {f'{person} in ' if person else ''}team {found.team}."
    )
    links = [PageLink("Stop and suspend the key", url("key-suspend", found.key))]
    return ask(
        request,
        form,
        "Cancel this request?",
        back,
        "Cancel request",
        note,
        effects=effects,
        links=links * _may_stop(request.actor, key),
        way_back="Let it go on",
    )


def _request_to_cancel(actor: Actor, request_id: str) -> SeenRequest:
    found = cancelling.find_request(request_id)
    sender = Sender(found.org, found.team, found.key, found.user_id)
    if not selection_for(actor, Names.load()).has(sender, found.model):
        raise Http404(cancelling.NOT_OPEN)
    may_cancel = rights.may_cancel_request(actor, cancelling.team_of(found), found.user_id)
    rights.require(may_cancel, "cancel this request")
    return found


def _may_stop(actor: Actor, key: Key | None) -> bool:
    """Suspending a key ends all its open requests."""
    return key is not None and not state_of(key) and rights.may_suspend_key(actor, key)
