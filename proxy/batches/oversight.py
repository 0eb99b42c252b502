"""What people can know of a batch without reading it, and who may cancel it."""

from datetime import datetime
from typing import NamedTuple

from django.db.models import Q, QuerySet

from accounts import audit, rights
from accounts.actor import Actor
from accounts.models import Team
from accounts.services.base import conflict, locked_as
from proxy.batches import batches
from proxy.batches.models import Batch
from proxy.errors import ApiError


class Estimate(NamedTuple):
    """Of a whole batch, from its lines so far. Each is None where they say nothing."""

    ends_at: datetime | None = None
    cost: int | None = None


def estimate(batch: Batch, now: datetime) -> Estimate:
    done = batch.completed + batch.failed
    if not (batch.status == Batch.Status.IN_PROGRESS and batch.in_progress_at and done):
        return Estimate()
    left = (now - batch.in_progress_at) * (batch.total - done) / done
    return Estimate(None if batch.waits_for else now + left, batch.cost * batch.total // done)


def visible_to(actor: Actor) -> QuerySet[Batch]:
    """This gives no right to a batch's files or its metadata, which only their owner reads."""
    every = Batch.objects.select_related("team__org", "user", "key").order_by("-created_at", "-pk")
    if actor.sees_everything:
        return every
    readable = Q(team__in=Team.objects.readable_by(actor))
    return every.filter(readable | Q(user=actor.user_id) if actor.user_id else readable)


def may_cancel(actor: Actor, batch: Batch) -> bool:
    is_own = actor.user is not None and batch.user_id == actor.user_id
    return is_own or rights.may_administer_keys(actor, batch.team)


def cancel(actor: Actor, batch: Batch) -> Batch:
    with locked_as(actor, batch) as actor:
        rights.require(may_cancel(actor, batch), "cancel someone else's batch")
        try:
            cancelled = batches.cancel(batch)
        except ApiError as error:
            raise conflict("status", error.message) from None
        after = {"key": batch.key_id, "completed": batch.completed, "total": batch.total}
        audit.record(actor, "batch.cancelled", batch.pk, within=batch.team, after=after)
    return cancelled
