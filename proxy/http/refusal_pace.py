"""Spreads out the answers to a flood of refusals. Its clients wait for them, and so ask less often."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from llmflow.core.allowances import Allowances

if TYPE_CHECKING:
    from proxy.http.request import Arrival

PER_SECOND, AT_ONCE = 100, 100
MAX_WAIT_SECONDS = 2


class RefusalPace:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._allowances = clock, Allowances(AT_ONCE, PER_SECOND)

    def seconds_for(self, sender: Hashable) -> float:
        now = self._clock()
        if (seconds := -self._allowances.left(sender, now) / PER_SECOND) >= MAX_WAIT_SECONDS:
            return MAX_WAIT_SECONDS
        self._allowances.spend(sender, 1, now)
        return max(0.0, seconds)

    async def wait(self, sender: Hashable, arrival: "Arrival | None") -> None:
        """`sender` is a person, or the network of someone who has shown no credential."""
        if seconds := self.seconds_for(sender):
            # No account bounds the requests whose clients have left, so they must not stay.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await (arrival.wait_for_close() if arrival else asyncio.Event().wait())


pace = RefusalPace()
