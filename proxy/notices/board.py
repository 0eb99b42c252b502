"""This process's copy of the notices, so that no request needs a query for them."""

import asyncio
from collections.abc import Callable
from datetime import datetime
from typing import Any

from accounts.changes import EVERYTHING, Change, changed
from accounts.models import Names
from llmflow.core.config.schema import Model
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job
from proxy.models import Notice

# How soon a reading that the database did not answer is tried again.
RETRY_SECONDS = 1


class NoticeBoard:
    """Any thread may read it."""

    def __init__(self, names: Callable[[], Names]) -> None:
        self._names = names
        self._notices: tuple[Notice, ...] = ()
        self._is_stale = False
        self.job = Job("read-notices", self._read, lambda: RETRY_SECONDS if self._is_stale else None)

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        changed.connect(self._on_change)
        await self._read()

    def close(self) -> None:
        changed.disconnect(self._on_change)

    def standing(self, now: datetime) -> list[Notice]:
        """Those that have not ended, whether or not they have begun."""
        return [notice for notice in self._notices if now < notice.ends_at]

    def about(self, model: Model | None, now: datetime) -> list[Notice]:
        """The standing ones about the whole gateway, and about this model."""
        subjects = {"", *self._names().every("model", model.name)} if model else {""}
        return [notice for notice in self.standing(now) if notice.model in subjects]

    def _on_change(self, change: Change, **signal: Any) -> None:
        if change.kind == "notice" or change == EVERYTHING:
            self._loop.call_soon_threadsafe(self.job.wake)

    async def _read(self) -> None:
        self._is_stale = True
        self._notices = await run_query(lambda: tuple(Notice.objects.standing()))
        self._is_stale = False
