"""Remembers that the database is down, so that each request need not wait to find that out."""

import logging

from accounts.models import Key
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job

logger = logging.getLogger(__name__)

PROBE_SECONDS = 0.5


class DatabaseOutage:
    def __init__(self) -> None:
        self.is_on = False
        self.job = Job("check-database", self._check, PROBE_SECONDS)

    def begin(self, reason: object) -> None:
        if not self.is_on:
            logger.error("only known keys are served, as the database cannot be asked: %s", reason)
            self.is_on = True
            self.job.wake()

    async def _check(self) -> None:
        if self.is_on:
            await run_query(Key.objects.exists)
            logger.info("keys are looked up again")
            self.is_on = False
