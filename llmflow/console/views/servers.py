"""The page of servers, and the dialogs that drain one and put it back."""

from typing import Any

from django.http import HttpResponse, QueryDict
from django.utils import timezone

from accounts import rights
from accounts.actor import Actor
from budgets.reports.last_minutes import MINUTES
from llmflow.console.ui.dialogs import ask, bind, done
from llmflow.console.ui.forms import Form, SearchForm
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, page, show
from proxy import runtime
from proxy.engines.catalogue import DrainCause, ServerEntry
from proxy.http import server_list
from proxy.http.fairshare import may_see_servers

LISTED = 100

_DRAINED = {
    DrainCause.SERVER: "The server has asked for no more work.",
    DrainCause.ENDS_AT: "Its job is about to end.",
    DrainCause.FILE: "The configuration file drains it.",
    DrainCause.ADMIN: "A gateway admin drained it.",
}


class ServerSearch(SearchForm):
    hint = "Server, model or pool"


def servers_for_display(actor: Actor, query: QueryDict) -> dict[str, Any]:
    form = ServerSearch(query)
    if not form.is_valid():
        return {"form": form}
    rows, missing = server_list.servers_seen_by(actor)
    words, now = form.cleaned_data["q"].casefold().split(), timezone.now()
    for word in words:
        rows = [
            row for row in rows if word in " ".join([row["name"], row["pool"], *row["models"]]).casefold()
        ]
    for row in rows:
        row["why_drained"] = _DRAINED.get(row["drained_by"], "")
        if (lease := row["lease"]) and lease["expires_at"]:
            row["lease_left"] = max(0, round((lease["expires_at"] - now).total_seconds()))
    return {
        "form": form,
        "servers": rows[:LISTED],
        "matching": len(rows),
        "missing": missing,
        "minutes": MINUTES,
        "is_narrowed": bool(words),
        "may_see": may_see_servers(actor),
        "may_drain": rights.may_drain_servers(actor),
    }


@page
def servers(request: PageRequest) -> HttpResponse:
    context = servers_for_display(request.actor, request.GET)
    header = PageHeader("Servers", "The engines behind each model. Those that need attention come first.")
    return show(request, "servers", header, 400 if context["form"].errors else 200, **context)


@page
def drain(request: PageRequest, name: str) -> HttpResponse:
    server, form = server_list.server_to_drain(request.actor, name), bind(request, Form)
    if form.is_valid():
        server_list.drain(request.actor, server, True)
        return done(request, f"{server.name} gets no more work.", url("servers"))
    effects = [
        "It gets no new requests, on any replica, until it is put back.",
        "Answers that can be paused go on on another server. The others finish where they are.",
        *(f"It is the last server of {model} that is not drained." for model in _left_without(server)),
    ]
    return ask(request, form, f"Drain {server.name}?", _back(), "Drain server", effects=effects)


@page
def undrain(request: PageRequest, name: str) -> HttpResponse:
    server, form = server_list.server_to_drain(request.actor, name), bind(request, Form)
    other = _DRAINED[server.drain_cause] if server.drain_cause not in (None, DrainCause.ADMIN) else ""
    note = f"{other} So it stays drained." if other else "It gets work again, as long as it is healthy."
    if form.is_valid():
        server_list.drain(request.actor, server, False)
        return done(request, f"The admin's drain of {server.name} is lifted. {note}", url("servers"))
    return ask(request, form, f"Put {server.name} back?", _back(), "Put back", note)


def _back() -> PageLink:
    return PageLink("Servers", url("servers"))


def _left_without(server: ServerEntry) -> list[str]:
    others = (
        each for each in runtime.gateway().catalogue.servers.values() if each.base_url != server.base_url
    )
    served = {model.name for other in others if not other.drain for model, _ in other.uses}
    return [model.name for model, _ in server.uses if model.name not in served]
