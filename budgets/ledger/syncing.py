"""Puts the spool on the disk, with one sync for all who wait at the same time."""

import asyncio
import contextlib
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor

from budgets.ledger.segments import Segment
from budgets.ledger.spool import Spool

logger = logging.getLogger(__name__)

# A sync that takes longer is no longer waited for.
DEADLINE_SECONDS = 5


class Syncer:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        # A thread of its own, so that a disk that hangs holds up nothing else, and nothing else the disk.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="spool")
        self._overdue_at = math.inf

    async def sync(self) -> None:
        """Returns once all that is in the spool now is on the disk, or that has failed or is overdue."""
        ends = [(each, each.size) for each in self._spool.segments() if each.needs_sync(each.size)]
        if ends and time.monotonic() < self._overdue_at:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(DEADLINE_SECONDS):
                    await asyncio.get_running_loop().run_in_executor(self._thread, self._sync, ends)

    def _sync(self, ends: list[tuple[Segment, int]]) -> None:
        """Most who have queued behind a sync find that it, or the next, has done their part too."""
        self._overdue_at = time.monotonic() + DEADLINE_SECONDS
        for segment, end in ends:
            try:
                if segment.needs_sync(end):
                    segment.sync()
            except (OSError, ValueError) as error:
                # Unless it has been stored and closed meanwhile.
                if segment.needs_sync(end):
                    logger.error("cannot sync %s: %s", segment.path, error)
                segment.sync_failed = True
        self._overdue_at = math.inf
