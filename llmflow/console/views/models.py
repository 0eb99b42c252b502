"""The models that someone may use, and the playground."""

from typing import Any

from asgiref.sync import async_to_sync
from django import forms
from django.db import connection
from django.db.models import F
from django.http import HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.views.decorators.http import require_POST

from accounts import rights
from accounts.actor import Actor
from accounts.callers import caller_of
from accounts.models import Team
from fairshare.servers import ServerState
from llmflow.console.playground import chat_as
from llmflow.console.ui import snippets
from llmflow.console.ui.forms import Form
from llmflow.console.ui.links import PageLink, name_of, url
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, page, show
from llmflow.core.config.schema import Model
from llmflow.core.http import error_response
from proxy import runtime

OFFERED_KEYS = 100
EVENT_STREAM = {"Content-Type": "text/event-stream; charset=utf-8", "X-Accel-Buffering": "no"}


class PlaygroundForm(Form):
    model = forms.ChoiceField()
    key = forms.ChoiceField(label="Charge to")
    max_tokens = forms.IntegerField(label="Longest answer, in tokens", min_value=1, initial=512)


@page
def models(request: PageRequest) -> HttpResponse:
    up = async_to_sync(_servers_up)()
    may_try = rights.chargeable_keys(request.actor).exists()
    rows = [_row(model, up) for model in _usable_models(request.actor)]
    actions = [PageLink("Open the playground", url("playground"), "primary")] * may_try
    header = PageHeader("Models", "Prices are in GPU-hours for a million tokens", actions=actions)
    return show(request, "models", header, rows=rows, may_try=may_try, base_url=snippets.base_url(request))


@page
def playground(request: PageRequest) -> HttpResponse:
    actor = request.actor
    keys = rights.chargeable_keys(actor).order_by(F("owner").asc(nulls_last=True), "-created_at")[
        :OFFERED_KEYS
    ]
    form = PlaygroundForm(initial={"model": request.GET.get("model")})
    form.choose_from("key", [(key.id, f"{name_of(key)} ({key.team})") for key in keys])
    form.choose_from("model", [(model.name, model.name) for model in _usable_models(actor)])
    header = PageHeader(
        "Playground", "Real calls: they queue, count against limits and are charged like any other"
    )
    may_create_key = rights.teams_for_new_keys(actor).exists()
    return show(request, "playground", header, form=form, has_keys=bool(keys), may_create_key=may_create_key)


@page
@require_POST
def chat(request: PageRequest, name: str) -> HttpResponseBase:
    """Takes the body of a chat completion, and streams the inference path's answer."""
    key = rights.chargeable_keys(request.actor).filter(pk=name).first()
    if not (caller := key and caller_of(key)):
        return error_response(404, "You have no live key with this ID.", code="not_found")
    # Django would keep the connection until the stream ends.
    if not connection.in_atomic_block:
        connection.close()
    return StreamingHttpResponse(chat_as(caller, request.body, request.client_address), headers=EVENT_STREAM)


def _usable_models(actor: Actor) -> list[Model]:
    every = runtime.gateway().catalogue.models.values()
    if actor.sees_everything:
        return list(every)
    lists = list(
        Team.objects.visible_to(actor).filter(disabled_at=None).values_list("allowed_models", flat=True)
    )
    return [model for model in every if any(model.name in (allowed or [model.name]) for allowed in lists)]


async def _servers_up() -> set[str]:
    servers = runtime.gateway().cluster.servers
    return {base_url for base_url, server in servers.items() if server.state is not ServerState.DOWN}


def _row(model: Model, up: set[str]) -> dict[str, Any]:
    servers = {upstream.base_url for upstream in model.upstreams.values()}
    return {"model": model, "servers": len(servers), "up": len(servers & up)}
