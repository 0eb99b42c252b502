"""The models that someone may use."""

from django.http import HttpResponse

from accounts import rights
from accounts.models import Team
from llmflow.console import lookups
from llmflow.console.ui import snippets
from llmflow.console.ui.chat_models import is_for_audio, refuses_chat
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.outages import outages
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, page, show
from llmflow.console.ui.pausing import pausing


@page
def models(request: PageRequest) -> HttpResponse:
    servers, pauses = outages().models, pausing()
    teams = Team.objects.filter(pk__in=rights.chargeable_keys(request.actor).values("team"))
    lists = list(teams.values_list("allowed_models", flat=True))
    rows = [
        {
            "model": model,
            "servers": servers[model.name].servers,
            "up": servers[model.name].working,
            "pausing": pauses.get(model.name),
            "has_audio": is_for_audio(model),
            "has_tokens": not (is_for_audio(model) and refuses_chat(model)),
            "may_try": lookups.is_on_any(model, lists) and not refuses_chat(model),
        }
        for model in lookups.usable_models(request.actor)
        if model.name in servers
    ]
    actions = [PageLink("Open the playground", url("playground"), "primary")] * bool(lists)
    header = PageHeader(
        "Models", "Prices are in GPU-hours for a million tokens, or for a minute of audio", actions=actions
    )
    return show(request, "models", header, rows=rows, base_url=snippets.base_url(request))
