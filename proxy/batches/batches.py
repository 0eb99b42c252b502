"""Finds, creates and cancels batches. These query the database, and check no rights."""

import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import orjson
from django.db import transaction
from django.dispatch import Signal
from django.utils import timezone

from accounts.callers import Caller
from accounts.models import Team
from llmflow.core import config
from proxy.batches import files
from proxy.batches.models import Batch, File, Owner
from proxy.batches.models.batches import CANCELLABLE, OPEN, Status
from proxy.batches.validation import ENDPOINTS
from proxy.errors import ApiError, invalid
from proxy.pipeline.tags import tags_of

ID = re.compile(r"batch_[0-9a-f]{24}")
WINDOW = timedelta(hours=24)
# An open batch holds a few megabytes of its file in memory.
MAX_OPEN_PER_PERSON, MAX_OPEN_PER_TEAM = 16, 64

# Sent, on any thread, once a batch has been created or cancelled.
changed = Signal()


def find(owner: Owner, batch_id: str) -> Batch:
    """Someone else's batch looks the same as one that does not exist."""
    if not (batch := ID.fullmatch(batch_id) and Batch.objects.of(owner).filter(pk=batch_id).first()):
        raise ApiError(404, "batch_not_found", "There is no such batch. GET /v1/batches lists yours.")
    return batch


def create(
    caller: Caller,
    file: File,
    endpoint: str,
    metadata: Mapping[str, str] | None = None,
    output_seconds: int | None = None,
    tags: str = "",
    owner: Owner | None = None,
) -> Batch:
    """The caller's key pays. Without an `owner`, the batch and its results are the file's owner's."""
    if caller.pseudonym:
        message = "A front end cannot submit a batch for the person whom it names. Use that person's own key."
        raise ApiError(403, "batch_not_allowed", message)
    if endpoint not in ENDPOINTS:
        raise invalid("endpoint", f'"endpoint" must be one of {", ".join(ENDPOINTS)}.')
    if file.purpose != File.Purpose.INPUT:
        raise invalid("input_file_id", 'This file holds results. Upload one with the purpose "batch".')
    # So that a wrong tag is refused now, and not for every line.
    tags_of(caller, tags, config.current().tags)
    owner, now = owner or file.owner, timezone.now()
    batch = Batch(**owner.fields(), key_id=caller.key_id, tags=tags, endpoint=endpoint, input=file)
    batch.input_file_id, batch.output_seconds = file.pk, output_seconds
    batch.created_at, batch.expires_at = now, now + WINDOW
    if metadata is not None:
        batch.sealed_metadata = batch.seal(orjson.dumps(metadata), "metadata")
    with transaction.atomic():
        Team.objects.select_for_update(no_key=True).get(pk=owner.team_id)
        if not File.objects.available().select_for_update().filter(pk=file.pk):
            raise ApiError(404, "file_not_found", "The file has just been deleted, or has expired.")
        _require_few_open(batch)
        files.require_room(owner.team_id)
        batch.save(force_insert=True)
        _announce()
    return batch


def cancel(batch: Batch) -> Batch:
    """Returns it as it is now."""
    begin_cancelling(batch)
    now = Batch.objects.get(pk=batch.pk)
    if now.status not in (Status.CANCELLING, Status.CANCELLED):
        message = f"The batch cannot be cancelled, since its status is {now.status}."
        raise ApiError(409, "batch_not_cancellable", message, should_retry=False)
    return now


def begin_cancelling(batch: Batch, problems: Sequence[Mapping[str, Any]] = ()) -> None:
    """Unless it is too late. `problems` say why, if nobody asked for it."""
    cancellable = Batch.objects.filter(pk=batch.pk, status__in=CANCELLABLE)
    changes = {"problems": list(problems), "waits_for": "", "why_waiting": ""}
    if cancellable.update(status=Status.CANCELLING, cancelling_at=timezone.now(), **changes):
        _announce()


def _require_few_open(new: Batch) -> None:
    teams = Batch.objects.filter(team=new.team_id, status__in=OPEN)
    own = teams.filter(user=new.user_id) if new.user_id else teams.filter(key=new.key_id)
    for batches, whose, most in ((own, "You", MAX_OPEN_PER_PERSON), (teams, "Your team", MAX_OPEN_PER_TEAM)):
        if batches.count() >= most:
            message = f"{whose} may have {most} batches open at once. Wait for one to end, or cancel one."
            raise ApiError(429, "too_many_batches", message, should_retry=False)


def _announce() -> None:
    transaction.on_commit(lambda: changed.send(Batch))
