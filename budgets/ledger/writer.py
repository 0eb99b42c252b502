"""Takes records from the inference path, and moves them to the database in the background."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from budgets.ledger.floods import Floods
from budgets.ledger.record import Record
from budgets.ledger.replay import store_batch
from budgets.ledger.segments import Segment
from budgets.ledger.spool import Spool
from budgets.ledger.syncing import Syncer
from llmflow.core.config.schema import Store
from llmflow.core.db.queries import DEADLINE_SECONDS, DatabaseUnavailable, run_query
from llmflow.core.jobs import Job

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A batch costs much the same whatever its size, so the more replicas there are, the longer each waits.
FLUSH_SECONDS, MAX_FLUSH_FACTOR = 0.25, 12
SYNC_SECONDS = 0.5
ADOPT_SECONDS = 5
TALLY_SECONDS = 1


class Ledger:
    def __init__(
        self, folder: Path, settings: Store, before_storing: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self.spool = Spool(folder, settings.queue_size)
        self._syncer = Syncer(self.spool)
        self.written = self.failed_writes = self.dropped = 0
        self._batch_size, self._before_storing = settings.batch_size, before_storing
        self._flushing = asyncio.Lock()
        self._since_snapshot: list[Record] | None = None
        self._floods = Floods()
        # Each is told the scopes of the costs that this process has just stored.
        self.on_spend: list[Callable[[set[str]], None]] = []

    def reserve(self) -> bool:
        """Makes sure of room for one record. Each success must be followed by one `append` or `release`."""
        return self.spool.reserve()

    def release(self) -> None:
        self.spool.reserved -= 1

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

    def append_unserved(self, record: Record) -> None:
        """For a request that reached no engine, and so has no cost. In a flood, it is only counted."""
        if not (self._floods.is_ordinary(record) and self.spool.append_unserved(record)):
            self._floods.tally(record)

    async def spool_tallies(self) -> None:
        """Those for which there is no room go on counting."""
        for kind, record in list(self._floods.tallies.items()):
            if not self.spool.append_unserved(record):
                return
            del self._floods.tallies[kind]

    def note(self, record: Record) -> bool:
        """Says what to record for a request if this process dies before its `append`."""
        try:
            self.spool.note(record)
        except OSError:
            return False
        return True

    async def make_durable(self, segment: Segment) -> bool:
        """Waits until a power cut could lose nothing that the file holds now, and says if that came about."""
        end = segment.size
        await self._syncer.sync()
        if not segment.is_durable(end):
            # The disk has failed or hangs, but the database's commit is as good.
            with contextlib.suppress(DatabaseUnavailable, TimeoutError):
                async with asyncio.timeout(DEADLINE_SECONDS):
                    await self.flush()
        return segment.is_durable(end)

    def note_stored(self, records: int, scopes: set[str]) -> None:
        """Also for records that went to the database without passing through the spool."""
        self.written += records
        for listener in self.on_spend:
            listener(scopes)

    def jobs(self, replicas: Callable[[], int]) -> list[Job]:
        def pause() -> float:
            return FLUSH_SECONDS * min(replicas(), MAX_FLUSH_FACTOR)

        return [
            Job("spool-tallies", self.spool_tallies, TALLY_SECONDS, at_stop=True),
            # Apart from storing, so that a database that hangs cannot delay it.
            Job("sync-spool", self._syncer.sync, SYNC_SECONDS, at_stop=True),
            Job("store-records", self.flush, pause, at_stop=True),
            Job("adopt-spools", self.adopt_orphans, ADOPT_SECONDS),
        ]

    async def adopt_orphans(self) -> None:
        self.spool.adopt_orphans()

    async def flush(self) -> None:
        """Stores all that is in the spool now, or raises `DatabaseUnavailable`."""
        async with self._flushing:
            await self._flush()

    async def snapshot(self, read: Callable[[], Awaitable[T]]) -> tuple[T, list[Record]]:
        """Stores the spool and reads the database. Also returns the records that came too late for that."""
        async with self._flushing:
            later = self._since_snapshot = []
            try:
                await self._flush()
                return await read(), later
            finally:
                self._since_snapshot = None

    async def _flush(self) -> None:
        self.spool.rotate()
        # The ends are noted before the first wait, so that what arrives meanwhile stays out.
        ends = [(segment, segment.size) for segment in self.spool.segments()]
        # First, or a power cut could leave a stored request's note in the file without its record.
        await self._syncer.sync()
        try:
            for segment, end in ends:
                await self._flush_segment(segment, end)
        except (DatabaseUnavailable, OSError) as error:
            self.failed_writes += 1
            raise DatabaseUnavailable(f"records wait in the spool: {error}") from error
        finally:
            self.spool.remove_stored()

    async def _flush_segment(self, segment: Segment, end: int) -> None:
        if segment.stored.offset < end and self._before_storing:
            await self._before_storing()
        while segment.stored.offset < end:
            batch = await run_query(store_batch, segment, segment.stored, end, self._batch_size)
            self.spool.mark_stored(segment, batch.end, batch.records)
            self.note_stored(batch.new, batch.scopes)
