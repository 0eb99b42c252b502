"""Cancels one open request, on whichever replica has it."""

from django.http import Http404

from accounts import audit, rights
from accounts.actor import Actor
from accounts.models import Names, Team
from accounts.services.base import locked_as
from proxy.http import replicas
from proxy.http.activity import under_current_names
from proxy.pipeline.census import SeenRequest

NOT_OPEN = "No request that you can see is running or waiting with this ID. It may have ended."


class ReplicaMissing(Exception):
    """The request may be on a replica that did not answer."""


def find_request(request_id: str) -> SeenRequest:
    """Whoever's it is. Show it only to someone who may see it."""
    found, missing = replicas.ask_whoever_knows("find", request_id)
    if found:
        return under_current_names(SeenRequest(**found[0]), Names.load())
    if missing:
        raise ReplicaMissing("The request was not found, but a replica did not answer. Try again.")
    raise Http404(NOT_OPEN)


def team_of(request: SeenRequest) -> Team:
    return Team.objects.select_related("org").get(name=request.team)


def cancel_request(actor: Actor, request: SeenRequest) -> bool:
    """Says whether it was still open. The audit entry comes first, so that no cancel can go without one."""
    team = team_of(request)
    with locked_as(actor, team) as actor:
        rights.require(rights.may_cancel_request(actor, team, request.user_id), "cancel this request")
        before = {"state": request.state, "key": request.key, "model": request.model}
        audit.record(actor, "request.cancelled", request.id, within=team, before=before)
    cancelled, missing = replicas.ask_whoever_knows("cancel", request.id)
    if missing and not cancelled:
        raise ReplicaMissing("A replica did not answer, so the request may still be running. Try again.")
    return bool(cancelled)
