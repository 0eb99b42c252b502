"""The probes of one server that are running, and what the others found."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

logger = logging.getLogger(__name__)

Finding = TypeVar("Finding")


class ProbeRuns(Generic[Finding]):
    """Runs each probe once, however many requests wait for it, and again only if it failed."""

    def __init__(self, base_url: str) -> None:
        self._base_url = base_url
        self.found: dict[Hashable, Finding] = {}
        self._running: dict[Hashable, asyncio.Task[None]] = {}

    async def find(
        self, subject: Hashable, probe: Callable[[], Awaitable[Finding]], patience: float | None = None
    ) -> Finding | None:
        """None if the probe fails, is called off or outlasts `patience`. It must bound its own time."""
        if subject not in self.found:
            if not self.is_running(subject):
                self._running[subject] = asyncio.create_task(self._run(subject, probe))
            await asyncio.wait([self._running[subject]], timeout=patience)
        return self.found.get(subject)

    def is_running(self, subject: Hashable) -> bool:
        return subject in self._running and not self._running[subject].done()

    def forget(self) -> None:
        self.found.clear()
        while self._running:
            self._running.popitem()[1].cancel()

    async def _run(self, subject: Hashable, probe: Callable[[], Awaitable[Finding]]) -> None:
        try:
            self.found[subject] = await probe()
        except OSError as error:
            reason = str(error) or "no answer"
            logger.warning("%s could not be probed, and will be again: %s", self._base_url, reason)
