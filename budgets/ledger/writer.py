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
from llmflow.core.jobs import Job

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
        """For a refused request. Its record has no cost, so it must not take the room of one that has."""
        if not self.spool.is_crowded and self.reserve():
            self.append(record)

    def jobs(self) -> list[Job]:
        return [
            # Apart from storing, so that a database that hangs cannot delay it.
            Job("sync-spool", self._sync, SYNC_SECONDS, at_stop=True),
            Job("store-records", self.flush, FLUSH_SECONDS, at_stop=True),
            Job("adopt-spools", self.adopt_orphans, ADOPT_SECONDS),
        ]

    async def adopt_orphans(self) -> None:
        self.spool.adopt_orphans()

    async def flush(self) -> None:
        """Stores all that is in the spool now, or raises `DatabaseUnavailable`."""
        async with self._flushing:
            await self._flush()

    async def snapshot(self, query: Callable[..., T], *args: Any) -> tuple[T, list[Record]]:
        """Stores the spool and runs a query. Also returns the records that came too late for the query."""
        async with self._flushing:
            later = self._since_snapshot = []
            try:
                await self._flush()
                return await run_query(query, *args), later
            finally:
                self._since_snapshot = None

    async def _flush(self) -> None:
        self.spool.rotate()
        try:
            # The ends are noted before the first wait, so that what arrives meanwhile stays out.
            for segment, end in [(segment, segment.size) for segment in self.spool.segments()]:
                await self._flush_segment(segment, end)
        except (DatabaseUnavailable, OSError) as error:
            self.failed_writes += 1
            raise DatabaseUnavailable(f"records wait in the spool: {error}") from error
        finally:
            self.spool.remove_stored()

    async def _flush_segment(self, segment: Segment, end: int) -> None:
        if segment.stored < end and self._before_storing:
            await self._before_storing()
        while segment.stored < end:
            offset, lines, new = await run_query(_store_next, segment, self._batch_size, end)
            self.spool.mark_stored(segment, offset, lines)
            self.written += new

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
    """Skips a record that the database rejects, or it would block the spool and then all requests."""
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
