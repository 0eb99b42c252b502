"""Reads keys that are in use again before they go stale, so that no request of theirs waits for it."""

import contextlib
from collections.abc import Awaitable, Callable

from llmflow.core.jobs import Job
from proxy.errors import ApiError

RENEWAL_SECONDS = 1


class Renewals:
    def __init__(self, look_up: Callable[[str], Awaitable[object]]) -> None:
        self._look_up = look_up
        # Only the hashes of known keys are noted, so the cache bounds this.
        self._due: set[str] = set()
        self.job = Job("renew-keys", self.renew, RENEWAL_SECONDS)

    def note(self, digest: str) -> None:
        self._due.add(digest)

    async def renew(self) -> None:
        """One at a time, which leaves the other threads to lookups that a request is waiting for."""
        for digest in list(self._due):
            # If it cannot be read it goes stale, and its next request deals with that.
            with contextlib.suppress(ApiError):
                await self._look_up(digest)
            self._due.discard(digest)
