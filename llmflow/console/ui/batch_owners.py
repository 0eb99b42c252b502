"""Which files a session may read: those of its own person, whatever their roles."""

import operator
from collections.abc import Iterable
from functools import reduce

from django.db.models import QuerySet

from accounts import rights
from llmflow.console.ui.pages import PageRequest
from proxy.batches.models import Batch, File, Owner


def owner_in(request: PageRequest, team_id: int) -> Owner:
    """An upload belongs to whoever made it. Its key, which others may hold too, only pays."""
    return Owner.of_session(team_id, request.actor)


def own_files(request: PageRequest, team_ids: Iterable[int]) -> QuerySet[File]:
    """Someone who has left a team loses their files in it, as they do their keys."""
    owner = owner_in(request, 0)
    each = (File.objects.of(owner._replace(team_id=team_id)) for team_id in set(team_ids))
    theirs = reduce(operator.or_, each, File.objects.none())
    return theirs.available().filter(team__in=rights.teams_for_new_keys(request.actor))


def files_of(request: PageRequest, batch: Batch) -> dict[str, File]:
    """Those that the session may read, by the name that they have in a URL."""
    ids = {"output": batch.output_file_id, "errors": batch.error_file_id, "input": batch.input_file_id}
    found = own_files(request, [batch.team_id]).in_bulk(ids.values())
    return {part: found[file_id] for part, file_id in ids.items() if file_id in found}


def why_no_files(request: PageRequest, batch: Batch) -> str:
    if Batch.objects.of(owner_in(request, batch.team_id)).filter(pk=batch.pk).exists():
        is_in_team = rights.may_create_key(request.actor, batch.team) and not batch.team.disabled
        return "Deleted, or expired" if is_in_team else "Closed to you, since you are no longer in its team"
    if batch.user_id and batch.user_id == request.actor.user_id:
        return "Closed to this session, since an admin made its link or token. Sign in with one of your own."
    return "Only their owner can read them"
