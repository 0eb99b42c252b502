"""Spreads out the answers to a flood of refusals. Its clients wait for them, and so ask less often."""

import asyncio
import time
from collections.abc import Callable, Hashable

from cachetools import LRUCache

PER_SECOND, AT_ONCE = 100, 100
MAX_WAIT_SECONDS = 2
MAX_SENDERS = 10_000


class RefusalPace:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._next_at: LRUCache[Hashable, float] = LRUCache(MAX_SENDERS)

    def seconds_for(self, sender: Hashable) -> float:
        now = self._clock()
        at = max(self._next_at.get(sender, 0.0), now - AT_ONCE / PER_SECOND)
        self._next_at[sender] = min(at + 1 / PER_SECOND, now + MAX_WAIT_SECONDS)
        return max(0.0, at - now)

    async def wait(self, sender: Hashable) -> None:
        """`sender` is a person, or the network of someone who has shown no credential."""
        if seconds := self.seconds_for(sender):
            await asyncio.sleep(seconds)


pace = RefusalPace()
