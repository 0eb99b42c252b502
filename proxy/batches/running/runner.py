"""Takes up the batches that nobody is running, and keeps each in step with the database."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.utils import timezone
from prometheus_client import CollectorRegistry

from llmflow.core import config
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from llmflow.core.jobs import Job
from proxy.batches import batches, files, storage
from proxy.batches.models import Batch
from proxy.batches.running import finishing, leases, standing
from proxy.batches.running.batch_run import BatchRun
from proxy.batches.running.leases import Deposed
from proxy.batches.running.metrics import BatchMetrics
from proxy.batches.running.results import Results
from proxy.batches.running.shared import Shared
from proxy.errors import ApiError
from proxy.pipeline.run import Pipeline

LOOK_SECONDS = 1.0
STORE_SECONDS = 0.25
# With no batch and no other replica, there is nothing to look for until one is created here.
IDLE_SECONDS = 3600.0
# How long a stopping gateway tries to store the results that it has.
STOP_SECONDS = 5
REMOVAL_SECONDS, REMOVALS_AT_ONCE = 3600, 100


class Runner:
    def __init__(
        self,
        pipeline: Callable[[], Pipeline],
        clock: Callable[[], float],
        registry: CollectorRegistry,
        *,
        has_replicas: bool,
    ) -> None:
        self._name, self._has_replicas = secrets.token_hex(8), has_replicas
        self.runs: dict[str, BatchRun] = {}
        self._sees_others = self._is_stopping = False
        self._metrics = BatchMetrics(registry)
        self._looker = Job("run-batches", self.look, self._seconds_between_looks)
        self._storer = Job("store-lines", self._store, lambda: STORE_SECONDS if self.runs else IDLE_SECONDS)
        remover = Job("remove-batches", remove_old, REMOVAL_SECONDS, on_one_replica=True)
        # Apart from the looks, so that a storage that hangs cannot cost a lease.
        self._measurer = Job("measure-room", self._measure_room, None)
        self._room = math.inf
        self.jobs = self._looker, self._storer, self._measurer, remover
        self._shared = Shared(
            pipeline=pipeline, clock=clock, on_result=self._on_result, look_again=self._looker.wake
        )

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        batches.changed.connect(self._on_change)
        if not self._has_replicas:
            await run_query(leases.end_all)
        if await run_query(leases.are_any_besides, ()):
            self._looker.wake()

    @property
    def is_busy(self) -> bool:
        return any(run.feeder and run.feeder.is_busy for run in self.runs.values())

    def make_room(self) -> None:
        """For a call that a rate limit has refused, before its client tries again."""
        for run in self.runs.values():
            if run.feeder:
                run.feeder.follow(run.standing)

    def stop_admitting(self) -> None:
        self._is_stopping = True
        for run in self.runs.values():
            run.drain()

    async def stop(self) -> None:
        """Call it while the jobs still run. Another process can go on with the batches at once."""
        self._is_stopping = True
        batches.changed.disconnect(self._on_change)
        if not (runs := list(self.runs.values())):
            return
        for run in runs:
            run.stop()
        await asyncio.wait([run.task for run in runs], timeout=STOP_SECONDS)
        for run in runs:
            run.abandon()
        await asyncio.wait([run.task for run in runs], timeout=STOP_SECONDS)
        with contextlib.suppress(DatabaseUnavailable):
            for run in runs:
                await run_query(leases.give_up, run.batch, deadline=STOP_SECONDS)

    async def look(self) -> None:
        self._sees_others = True
        try:
            # Those that are running first, since reading goes on when the disk is full.
            await self._follow([])
            await self._renew()
            self._sees_others = await run_query(leases.are_any_besides, list(self.runs))
            if self._sees_others and not self._is_stopping and await _has_storage():
                await self._follow(await run_query(leases.claim, self._name, list(self.runs)))
        finally:
            self._metrics.set_batches(run.wait.code for run in self.runs.values())

    def _seconds_between_looks(self) -> float:
        return LOOK_SECONDS if self.runs or self._sees_others or self._has_replicas else IDLE_SECONDS

    async def _follow(self, claimed: list[Batch]) -> None:
        runs = list(self.runs.values())
        if not (runs or claimed):
            return
        self._measurer.wake()
        changes_seen = self._shared.pipeline().parts.open_requests.changes.count
        standings = await run_query(standing.read, [*claimed, *(run.batch for run in runs)], self._room)
        for run in runs:
            if found := standings.pop(run.batch.pk, None):
                run.follow(found, changes_seen)
            else:
                run.abandon()
        for found in () if self._is_stopping else standings.values():
            run = self.runs[found.batch.pk] = BatchRun(found, changes_seen, self._shared)
            run.task.add_done_callback(self._forget_ended)
            self._storer.wake()

    async def _measure_room(self) -> None:
        with contextlib.suppress(ApiError):
            self._room = await storage.run(lambda: storage.current().room())

    def _forget_ended(self, task: asyncio.Task[None]) -> None:
        self.runs = {name: run for name, run in self.runs.items() if run.task is not task}
        self._looker.wake()

    async def _renew(self) -> None:
        changes: dict[Batch, dict[str, Any]] = {}
        for run in self.runs.values():
            batch, wait = run.batch, run.wait
            if wait != (batch.waits_for, batch.why_waiting):
                changes[batch] = {"waits_for": wait.code, "why_waiting": wait.message}
            elif leases.is_due_for_renewal(batch):
                changes[batch] = {}
        if changes:
            await run_query(leases.renew, changes)

    async def _store(self) -> None:
        """One transaction at a time for all batches, which leaves the database's other threads free."""
        failure = None
        for run in list(self.runs.values()):
            try:
                if run.results.transactions_waiting:
                    self._metrics.count_lines(await run.results.store_some())
                    self._on_result(run.batch, run.results)
            except Deposed:
                run.abandon()
            except DatabaseUnavailable as error:
                failure = error
            run.note_stored()
        if failure:
            raise failure

    def _on_result(self, batch: Batch, results: Results) -> None:
        if results.transactions_waiting >= 1 and not results.cannot_store:
            self._storer.wake()
        # What the line held goes to whichever of its sender's batches started one longest ago.
        feeders = [run.feeder for run in self.runs.values() if run.feeder and _share_limits(run.batch, batch)]
        for feeder in sorted(feeders, key=lambda feeder: feeder.started_at):
            feeder.try_again()

    def _on_change(self, **signal: Any) -> None:
        self._loop.call_soon_threadsafe(self._looker.wake)


def _share_limits(one: Batch, other: Batch) -> bool:
    is_same_member = one.user_id is not None and (one.team_id, one.user_id) == (other.team_id, other.user_id)
    return is_same_member or one.key_id == other.key_id


async def _has_storage() -> bool:
    try:
        await files.check_storage()
    except ApiError:
        return False
    return True


async def remove_old() -> None:
    """A batch is listed for at least as long as its files are kept."""
    before = timezone.now() - timedelta(seconds=config.current().batches.retention) - batches.WINDOW
    old = Batch.objects.filter(expires_at__lt=before)
    while some := await run_query(lambda: list(old[:REMOVALS_AT_ONCE])):
        for batch in some:
            await finishing.remove_results(batch)
        await run_query(old.filter(pk__in=[batch.pk for batch in some]).delete)
