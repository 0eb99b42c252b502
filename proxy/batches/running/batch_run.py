"""Takes one batch from whatever status it has to its end, for as long as this process has its lease."""

import asyncio
import logging
from dataclasses import replace
from typing import Any

from django.utils import timezone

from accounts.callers import Caller
from budgets.ledger.scopes import scopes_of
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from proxy.batches import keys
from proxy.batches.models import Batch
from proxy.batches.models.batches import Status
from proxy.batches.running import finishing, leases
from proxy.batches.running.feeder import NO_STORAGE, Feeder
from proxy.batches.running.leases import Deposed
from proxy.batches.running.results import Results, numbers_done
from proxy.batches.running.shared import Shared
from proxy.batches.running.standing import Standing, Wait
from proxy.batches.validation import Checked, validate
from proxy.errors import ApiError
from proxy.pipeline.running import new_record

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1.0


class BatchRun:
    def __init__(self, standing: Standing, changes_seen: int, shared: Shared) -> None:
        """`changes_seen` is how many changes of rights there had been before `standing` was read."""
        self.standing, self._changes_seen, self._shared = standing, changes_seen, shared
        self.results = Results(standing.batch, shared.pipeline().parts)
        self.feeder: Feeder | None = None
        self._stored = asyncio.Event()
        self._trouble: Wait | None = None
        self._is_draining = self._is_leaving = False
        self.task = asyncio.create_task(self._run())

    @property
    def batch(self) -> Batch:
        """As it was a moment ago."""
        return self.standing.batch

    @property
    def wait(self) -> Wait:
        return (self.feeder and self.feeder.wait) or self._trouble or Wait()

    def follow(self, standing: Standing, changes_seen: int) -> None:
        self.standing, self._changes_seen = standing, changes_seen
        if self.feeder:
            self.feeder.follow(standing)

    def note_stored(self) -> None:
        self._stored.set()
        if self.feeder:
            self.feeder.wake()

    def drain(self) -> None:
        """The lines that are under way go on, and it then leaves the batch to another process."""
        self._is_draining = True
        if self.feeder:
            self.feeder.close()

    def stop(self) -> None:
        """Ends them too, and stores the results that it has."""
        self.drain()
        if self.feeder:
            self.feeder.withdraw(self.standing.ending)
        else:
            self.abandon()

    def abandon(self) -> None:
        if not self._is_leaving:
            self._is_leaving = True
            self.task.cancel()

    async def _run(self) -> None:
        try:
            while not self._is_draining and await self._try_step():
                pass
            await run_query(leases.give_up, self.batch)
        except (Deposed, DatabaseUnavailable):
            pass
        except Exception:
            logger.exception("%s failed, and will be taken up again when its lease ends", self.batch)
        finally:
            self._is_leaving = True
            await self.results.discard()

    async def _try_step(self) -> bool:
        """Says whether anything is left to do."""
        try:
            has_more, self._trouble = await self._step(), None
            return has_more
        except (ApiError, DatabaseUnavailable) as error:
            if not self._trouble:
                logger.error("%s waits: %s", self.batch, getattr(error, "message", error))
            self._trouble = Wait.because_of(error) if isinstance(error, ApiError) else NO_STORAGE
            await asyncio.sleep(RETRY_SECONDS)
            return True

    async def _step(self) -> bool:
        await keys.load()
        batch = await run_query(leases.read, self.batch)
        await self._catch_up_budgets()
        if not batch.is_open:
            await finishing.remove_results(batch)
            await run_query(lambda: leases.give_up(batch, is_finished=True))
            return False
        if batch.status in (Status.FINALIZING, Status.CANCELLING):
            async with self._shared.turn_at_files(batch):
                await finishing.write_files(batch)
        elif batch.expires_at <= timezone.now():
            await _move(batch, Status.FINALIZING)
        elif batch.status == Status.VALIDATING:
            await self._validate(batch)
        else:
            await self._run_lines(batch)
        return True

    async def _catch_up_budgets(self) -> None:
        """The batch's last holder may have died between storing costs and confirming them."""
        if caller := self.standing.caller:
            tags = ",".join(filter(None, [*map(str.strip, self.batch.tags.split(",")), *caller.tags]))
            record = replace(new_record(caller, "", ""), tags=tags)
            await self._shared.pipeline().parts.budgets.catch_up(scopes_of(record))

    async def _validate(self, batch: Batch) -> None:
        # A batch whose key is gone has been cancelled, and an open one has its input.
        assert self.standing.caller
        assert batch.input
        try:
            async with self._shared.turn_at_files(batch):
                catalogue = self._shared.pipeline().parts.catalogue
                checked = await validate(batch.input, batch.endpoint, self.standing.caller, catalogue)
        except ApiError as error:
            if error.code != "file_damaged":
                raise
            checked = _failed_by(error)
        if checked.problems:
            await _move(batch, Status.FAILED, problems=checked.problems, input=None)
        else:
            await _move(batch, Status.IN_PROGRESS, model=checked.model, total=checked.lines)

    async def _run_lines(self, batch: Batch) -> None:
        assert batch.input
        done = await run_query(numbers_done, batch)
        if self._is_draining:
            return
        feeder = self.feeder = Feeder(batch, done, self.results, self._shared, self._current_caller)
        self._trouble = None
        try:
            feeder.follow(self.standing)
            await feeder.run(batch.input)
            while self.results.transactions_waiting:
                self._stored.clear()
                await self._stored.wait()
        finally:
            self.feeder = None
        if not self._is_draining:
            await _move(batch, Status.FINALIZING, problems=_failed_by(feeder.damage).problems)

    def _current_caller(self) -> Caller | None:
        caller, changes = self.standing.caller, self._shared.pipeline().parts.open_requests.changes
        if caller and changes.touches(caller, since=self._changes_seen):
            self._shared.look_again()
            return None
        return caller


def _failed_by(error: ApiError | None) -> Checked:
    checked = Checked()
    if error:
        checked.add(None, error.code, error.message)
    return checked


async def _move(batch: Batch, status: Status, **values: Any) -> None:
    """Unless it has been cancelled meanwhile."""
    values |= {"status": status, f"{status}_at": timezone.now(), "waits_for": "", "why_waiting": ""}
    await run_query(lambda: leases.fenced(batch).filter(status=batch.status).update(**values))
