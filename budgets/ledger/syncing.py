"""Puts the spool on the disk, with one sync for all who wait at the same time."""

import asyncio
import logging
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
        self._running: asyncio.Future[None] | None = None
        self._deadline = 0.0

    async def sync(self) -> None:
        """Returns once all that is in the spool now is on the disk, or that has failed or is overdue."""
        loop = asyncio.get_running_loop()
        ends = [(segment, segment.size) for segment in self._spool.segments()]
        while any(segment.needs_sync(end) for segment, end in ends):
            if not self._running or self._running.done():
                self._running = loop.run_in_executor(self._thread, _sync, self._spool.segments())
                self._deadline = loop.time() + DEADLINE_SECONDS
            done, _ = await asyncio.wait([self._running], timeout=max(0, self._deadline - loop.time()))
            if not done:
                return


def _sync(segments: list[Segment]) -> None:
    for segment in segments:
        try:
            if segment.needs_sync(segment.size):
                segment.sync()
        except (OSError, ValueError) as error:
            # Unless it has been stored and closed meanwhile.
            if segment.needs_sync(segment.size):
                logger.error("cannot sync %s: %s", segment.path, error)
            segment.sync_failed = True
