"""The models that someone may use."""

from django.http import HttpResponse

from accounts import rights
from accounts.models import Team
from llmflow.console import lookups
from llmflow.console.ui import snippets
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.model_offers import offered_for
from llmflow.console.ui.notices import banners_for
from llmflow.console.ui.outages import outages
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, page, show
from llmflow.console.ui.pausing import pausing
from proxy import runtime
from proxy.engines.kind_probes import PATHS
from proxy.models import Notice


@page
def models(request: PageRequest) -> HttpResponse:
    servers, pauses = outages().models, pausing()
    teams = Team.objects.filter(pk__in=rights.chargeable_keys(request.actor).values("team"))
    lists = list(teams.values_list("allowed_models", flat=True))
    catalogue, usable = runtime.gateway().catalogue, lookups.usable_models(request.actor)
    names = {model.name for model in usable if model.name in servers}
    for_chat = {model.name for model in offered_for("chat", catalogue)}
    rows = []
    for model in (model for model in usable if model.name in names):
        kinds = catalogue.kinds_of(model)
        rows.append(
            {
                "model": model,
                "servers": servers[model.name].servers,
                "up": servers[model.name].working,
                "pausing": pauses.get(model.name),
                # Only a server can show that it serves a second kind.
                "kinds": kinds if catalogue.found_kinds.get(model.name) else kinds[:1],
                "path": PATHS[kinds[0]] if kinds else "",
                "fallbacks": [other.name for other in catalogue.fallbacks_of(model) if other.name in names],
                "has_audio": "transcription" in kinds or model.cost.stated_audio is not None,
                "has_tokens": kinds != ("transcription",),
                "has_output": not kinds or "chat" in kinds,
                "may_try": model.name in for_chat and lookups.is_on_any(model, lists),
            }
        )
    actions = [PageLink("Announce maintenance", url("new-notice"))] * rights.may_set_notices(request.actor)
    actions += [PageLink("Open the playground", url("playground"), "primary")] * bool(lists)
    header = PageHeader(
        "Models", "Prices are in GPU-hours for a million tokens, or for a minute of audio", actions=actions
    )
    # From the database, since a change to the notices leads here before this process may have read it.
    banners = banners_for(request.actor, list(Notice.objects.standing()))
    return show(request, "models", header, rows=rows, banners=banners, base_url=snippets.base_url(request))
