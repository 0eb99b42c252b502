"""Reads callers from the database, with one query at a time for all the secrets that are waiting.

So guesses cost the database little, and shut out nobody who shares their address.
"""

import asyncio

from accounts.callers import Caller, find_callers
from accounts.models.imports import IMPORTED_KEY_ID_PREFIX
from llmflow.core.db.queries import run_query
from proxy.auth.imports import ImportWatch

# The pause after a query that held a wrong secret, in which further guesses gather.
PAUSE_SECONDS = 0.02


class KeyLookups:
    """Whoever calls `find` bounds how many secrets wait."""

    def __init__(self) -> None:
        self._waiting: set[str] = set()
        self._next_query: asyncio.Task[dict[str, Caller]] | None = None
        self._one_at_a_time = asyncio.Lock()
        self._last_had_misses = False
        self.imports = ImportWatch()

    async def find(self, digest: str) -> Caller | None:
        """Raises `DatabaseUnavailable`. The query begins after this call, so it sees every earlier change."""
        self._waiting.add(digest)
        self._next_query = self._next_query or asyncio.create_task(self._query())
        return (await asyncio.shield(self._next_query)).get(digest)

    async def _query(self) -> dict[str, Caller]:
        async with self._one_at_a_time:
            if self._last_had_misses:
                await asyncio.sleep(PAUSE_SECONDS)
            digests, self._waiting, self._next_query = self._waiting, set(), None
            callers = await run_query(find_callers, digests)
            self._last_had_misses = len(callers) < len(digests)
            if any(caller.key_id.startswith(IMPORTED_KEY_ID_PREFIX) for caller in callers.values()):
                # Or the key could be served before the budgets that came with it are known.
                await self.imports.check()
            return callers
