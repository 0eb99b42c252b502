"""Deletes old request records. The rollups stay whole."""

import asyncio
import time
from datetime import datetime

from budgets.models import Horizon, UsageRecord
from budgets.periods import as_datetime, window_of
from llmflow.core import config
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job

PRUNE_SECONDS = 600
# Small batches with pauses between them, so that new records never wait long for the write lock.
BATCH_SIZE = 2000
PAUSE_SECONDS = 0.05


def job() -> Job:
    return Job("prune-records", _prune_as_configured, PRUNE_SECONDS, at_start=True, on_one_replica=True)


async def _prune_as_configured() -> None:
    if retention := config.current().store.retention:
        await prune(retention)


async def prune(retention: float) -> None:
    before = as_datetime(window_of("hour", max(0, time.time() - retention)).start)
    # The horizon moves first, or a report could sum an hour that is half deleted.
    await run_query(_advance_horizon, before)
    while await run_query(_delete_batch, before) == BATCH_SIZE:
        await asyncio.sleep(PAUSE_SECONDS)


def horizon() -> datetime | None:
    return Horizon.objects.values_list("at", flat=True).first()


def _advance_horizon(to: datetime) -> None:
    Horizon.objects.get_or_create(pk=1, defaults={"at": to})
    Horizon.objects.filter(at__lt=to).update(at=to)


def _delete_batch(before: datetime) -> int:
    batch = UsageRecord.objects.filter(finished_at__lt=before).values("pk")[:BATCH_SIZE]
    return UsageRecord.objects.filter(pk__in=batch).delete()[0]
