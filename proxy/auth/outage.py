"""Notes that the database is out, so that each request need not find that out again by waiting."""

import asyncio
import logging

from accounts.models import Key
from llmflow.core.db.queries import DatabaseUnavailable, run_query

logger = logging.getLogger(__name__)

PROBE_SECONDS = 0.5


class Outage:
    def __init__(self) -> None:
        self._begun = asyncio.Event()

    @property
    def is_on(self) -> bool:
        return self._begun.is_set()

    def begin(self, reason: object) -> None:
        if not self.is_on:
            logger.error("only known keys are served, as the database cannot be asked: %s", reason)
            self._begun.set()

    async def run(self) -> None:
        while await self._begun.wait():
            try:
                await run_query(Key.objects.exists)
            except DatabaseUnavailable:
                await asyncio.sleep(PROBE_SECONDS)
            else:
                logger.info("keys are looked up again")
                self._begun.clear()
