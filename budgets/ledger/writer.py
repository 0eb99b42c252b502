"""Takes records from the inference path, and moves them to the database in the background."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import orjson
from django.db import DataError

from budgets.ledger.record import Record
from budgets.ledger.segments import Segment
from budgets.ledger.spool import Spool
from budgets.ledger.store import store
from llmflow.core.config.schema import Store
from llmflow.core.db.queries import DatabaseUnavailable, run_query

logger = logging.getLogger(__name__)

T = TypeVar("T")

FLUSH_SECONDS = 0.25
SYNC_SECONDS = 0.5
ADOPT_SECONDS = 5


class Ledger:
    def __init__(
        self, folder: Path, settings: Store, before_storing: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self.spool = Spool(folder, settings.queue_size)
        self.written = self.failed_writes = self.dropped = 0
        self._batch_size, self._before_storing = settings.batch_size, before_storing
        self._flushing = asyncio.Lock()
        self._failing = False
        self._since_snapshot: list[Record] | None = None

    def reserve(self) -> bool:
        """Makes sure of room for one record. Each success must be followed by one `append`."""
        return self.spool.reserve()

    def append(self, record: Record) -> bool:
        try:
            self.spool.append(record)
        except OSError as error:
            self.dropped += 1
            logger.error(
                "the spool refused a record (%s): %s", error, record, extra={"request_id": record.id}
            )
            return False
        if self._since_snapshot is not None:
            self._since_snapshot.append(record)
        return True

    def append_if_room(self, record: Record) -> None:
        """For a refusal, which costs nothing and must not crowd out records that do."""
        if not self.spool.is_crowded and self.reserve():
            self.append(record)

    async def run(self) -> None:
        # Syncing has a loop of its own, so that a hanging database cannot delay it.
        async with asyncio.TaskGroup() as loops:
            for loop in (self._keep_flushing, self._keep_syncing, self._keep_adopting):
                loops.create_task(loop())

    async def flush(self) -> bool:
        """Stores all that is in the spool now. Says whether the database took it."""
        async with self._flushing:
            return await self._flush()

    async def snapshot(self, query: Callable[..., T], *args: Any) -> tuple[T, list[Record]]:
        """Runs a query that sees every record appended so far, but for exactly those returned with it."""
        async with self._flushing:
            later = self._since_snapshot = []
            try:
                if not await self._flush():
                    raise DatabaseUnavailable("it does not take the spool's records")
                return await run_query(query, *args), later
            finally:
                self._since_snapshot = None

    async def close(self) -> None:
        await self._sync()
        await self.flush()
        self.spool.close()

    async def _flush(self) -> bool:
        self.spool.rotate()
        try:
            # The ends are noted before the first wait, so that what arrives meanwhile stays out.
            for segment, end in [(segment, segment.size) for segment in self.spool.segments()]:
                await self._flush_segment(segment, end)
        except (DatabaseUnavailable, OSError) as error:
            self.failed_writes += 1
            if not self._failing:
                logger.error("records wait in the spool, as the database did not take them: %s", error)
            self._failing = True
        else:
            self._failing = False
        self.spool.remove_stored()
        return not self._failing

    async def _flush_segment(self, segment: Segment, end: int) -> None:
        if segment.stored < end and self._before_storing:
            await self._before_storing()
        while segment.stored < end:
            offset, lines, new = await run_query(_store_next, segment, self._batch_size, end)
            self.spool.mark_stored(segment, offset, lines)
            self.written += new

    async def _keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_SECONDS)
            await self.flush()

    async def _keep_syncing(self) -> None:
        while True:
            await asyncio.sleep(SYNC_SECONDS)
            await self._sync()

    async def _keep_adopting(self) -> None:
        while True:
            await asyncio.sleep(ADOPT_SECONDS)
            self.spool.adopt_orphans()

    async def _sync(self) -> None:
        for segment in self.spool.segments():
            if segment.needs_sync:
                # It may have been stored and closed meanwhile.
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(segment.sync)


def _store_next(segment: Segment, batch_size: int, end: int) -> tuple[int, int, int]:
    """Stores one batch. Returns the offset after it, its lines, and how many of them were new."""
    lines, offset = segment.unstored_lines(batch_size, end)
    records = []
    for line in lines:
        try:
            # A power cut can leave zero bytes where earlier records were to be.
            records.append(Record(**orjson.loads(line.rpartition(b"\0")[2])))
        except (orjson.JSONDecodeError, TypeError):
            _skip(segment, "an unreadable line")
    return offset, len(lines), _store_what_fits(records, segment)


def _store_what_fits(records: list[Record], segment: Segment) -> int:
    """One record that no column can hold must not keep back all that follow, and so close the gateway."""
    try:
        return store(records)
    except (DataError, OverflowError, TypeError, ValueError):
        if half := len(records) // 2:
            return sum(_store_what_fits(part, segment) for part in (records[:half], records[half:]))
        _skip(segment, f"the record {records[0].id}, as the database cannot hold it,")
        return 0


def _skip(segment: Segment, what: str) -> None:
    segment.damaged = True
    logger.error("skipped %s in %s, which will be kept as .damaged", what, segment.path.name)
