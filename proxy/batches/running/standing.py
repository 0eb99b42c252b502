"""What the database says of a batch that is being run: who pays for it, and whether it may go on."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from django.db.models import Sum
from django.utils import timezone

from accounts.callers import KEYS, REVOKED, Caller, caller_with
from accounts.models import Key, Names
from llmflow.core import config
from proxy.batches import batches
from proxy.batches.models import Batch
from proxy.batches.models.batches import CANCELLABLE, OPEN, Status
from proxy.batches.running.output_lines import CANCELLED, EXPIRED, Ending
from proxy.errors import ApiError, key_suspended

# Lines stop while there is still room to write all results to their files, with those that are on their way.
ROOM_FACTOR = 2


class Wait(NamedTuple):
    """Why a batch starts no line."""

    code: str = ""
    message: str = ""

    @classmethod
    def because_of(cls, error: ApiError) -> "Wait":
        """Admins read it too, and it is stored in clear, so it repeats nothing of a request."""
        if error.code == "model_not_found":
            return cls(error.code, "The batch's model has been withdrawn, or its key may no longer use it.")
        return cls(error.code, "The engine is busy or not ready." if error.quotes_request else error.message)


class Standing(NamedTuple):
    batch: Batch
    # None if the key no longer exists.
    caller: Caller | None
    ending: Ending | None
    barrier: Wait | None


def read(held: Collection[Batch], room: float) -> dict[str, Standing]:
    """Leaves out those that another process has taken. It cancels those whose key has been revoked.

    `room` is the bytes that stored files may still take.
    """
    numbers = {batch.pk: batch.lease_number for batch in held}
    rows = [row for row in Batch.objects.filter(pk__in=numbers) if row.lease_number == numbers[row.pk]]
    keys, names = KEYS.in_bulk({row.key_id for row in rows} - {None}), Names.load()
    open_ones = Batch.objects.unfinished().filter(status__in=OPEN)
    result_bytes = dict(open_ones.values_list("team").annotate(Sum("result_bytes")))
    is_full = ROOM_FACTOR * sum(result_bytes.values()) > room
    standings = {}
    for batch in rows:
        caller = _caller_of(keys[batch.key_id], names) if batch.key_id in keys else None
        if batch.status in CANCELLABLE and not (caller and caller.valid_until):
            code, reason = caller.ending if caller else REVOKED
            batches.begin_cancelling(batch, [{"code": code, "message": reason, "param": None, "line": None}])
            batch.status = Status.CANCELLING
        barrier = _barrier(caller, result_bytes.get(batch.team_id, 0), is_full) if caller else None
        standings[batch.pk] = Standing(batch, caller, _ending(batch), barrier)
    return standings


def _caller_of(key: Key, names: Names) -> Caller:
    """It has no secret, so no rotation ends it."""
    caller = caller_with(key, names=names)
    buckets = tuple(bucket._replace(leaves_half=True) for bucket in caller.buckets)
    return replace(caller, buckets=buckets)


def _ending(batch: Batch) -> Ending | None:
    if batch.status == Status.CANCELLING:
        return CANCELLED
    return EXPIRED if batch.expires_at <= timezone.now() else None


def _barrier(caller: Caller, teams_result_bytes: int, is_full: bool) -> Wait | None:
    settings = config.current().batches
    if not settings.enabled:
        return Wait("batches_disabled", "The gateway's operator has switched batches off.")
    if caller.why_suspended:
        return Wait.because_of(key_suspended(caller.why_suspended))
    if caller.valid_until <= timezone.now().timestamp():
        return Wait("key_expired", "The key has expired. Extend it, or cancel the batch to get its results.")
    if teams_result_bytes > settings.team_quota_bytes:
        message = (
            f"The results of your team's open batches exceed its quota of {settings.team_quota_bytes:,} "
            "bytes. Cancel one to get its results, or ask the operator for more room."
        )
        return Wait("file_quota_exceeded", message)
    if is_full:
        return Wait("storage_full", "The gateway's disk has no room for more results. Tell its operator.")
    return None
