"""Which process runs a batch. The lease only saves work: the fence is what keeps two from writing."""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.db.models import Exists, F, OuterRef, Q, QuerySet
from django.utils import timezone

from proxy.batches.models import Batch
from proxy.batches.models.batches import OPEN

LEASE_SECONDS = 8
# In each look, so that the replicas share out the batches of one that has died.
CLAIMS_AT_ONCE = 16


class Deposed(Exception):
    """Another process has the batch now, or it has been deleted."""


def fenced(batch: Batch) -> QuerySet[Batch]:
    """Its row, for as long as nobody else has taken it."""
    return Batch.objects.filter(pk=batch.pk, lease_number=batch.lease_number)


def read(batch: Batch) -> Batch:
    if not (now := fenced(batch).select_related("input").first()):
        raise Deposed
    return now


def lock(batch: Batch) -> None:
    """Begins a transaction's writes to an open batch. Nobody can take the batch until it has ended."""
    if not fenced(batch).filter(status__in=OPEN).update(lease_until=_end_of_lease()):
        raise Deposed


def are_any_besides(own: Collection[str]) -> bool:
    return Batch.objects.unfinished().exclude(pk__in=own).exists()


def claim(holder: str, own: Collection[str]) -> list[Batch]:
    """A person's batches stay on one replica, where they take turns at the limits that they share."""
    now = timezone.now()
    free = Batch.objects.filter(lease_until__lte=now).exclude(pk__in=own)
    same_sender = Q(key=OuterRef("key")) | Q(team=OuterRef("team"), user=OuterRef("user"))
    elsewhere = Batch.objects.filter(same_sender, lease_until__gt=now).exclude(lease_holder=holder)
    claimed = []
    for batch in free.filter(~Exists(elsewhere)).order_by("created_at")[:CLAIMS_AT_ONCE]:
        taken = {"lease_holder": holder, "lease_number": F("lease_number") + 1}
        if fenced(batch).filter(lease_until__lte=now).update(lease_until=_end_of_lease(), **taken):
            batch.lease_number += 1
            claimed.append(batch)
    return claimed


def is_due_for_renewal(batch: Batch) -> bool:
    return not batch.lease_until or _end_of_lease() - batch.lease_until > timedelta(seconds=LEASE_SECONDS / 4)


@transaction.atomic
def renew(changes: Mapping[Batch, Mapping[str, Any]]) -> None:
    """Each open batch also gets these values."""
    for batch, values in changes.items():
        fenced(batch).update(lease_until=_end_of_lease())
        if values:
            fenced(batch).filter(status__in=OPEN).update(**values)


def give_up(batch: Batch, *, is_finished: bool = False) -> None:
    until = None if is_finished else timezone.now()
    fenced(batch).update(lease_until=until, lease_holder="", lease_number=F("lease_number") + 1)


def end_all() -> None:
    """For a gateway that has no replicas, and so knows that the holders are dead."""
    if (unfinished := Batch.objects.unfinished()).exists():
        unfinished.update(lease_until=timezone.now())


def _end_of_lease() -> datetime:
    return timezone.now() + timedelta(seconds=LEASE_SECONDS)
