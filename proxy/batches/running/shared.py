"""What all the batches that one process runs have in common."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from proxy.batches.models import Batch
from proxy.batches.running.results import Results
from proxy.pipeline.run import Pipeline

# The files that are validated or written at once. Each takes several megabytes meanwhile.
FILES_AT_ONCE = 4


@dataclass(frozen=True, kw_only=True)
class Shared:
    # As the latest reload left it.
    pipeline: Callable[[], Pipeline]
    clock: Callable[[], float]
    on_result: Callable[[Batch, Results], None]
    # Asks for every batch's standing to be read again now.
    look_again: Callable[[], None]
    _files: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(FILES_AT_ONCE))
    _teams: WeakValueDictionary[int, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    @contextlib.asynccontextmanager
    async def turn_at_files(self, batch: Batch) -> AsyncIterator[None]:
        """One for each team, so that its many batches delay another's by one."""
        async with self._teams.setdefault(batch.team_id, asyncio.Lock()), self._files:
            yield
