"""Bounds the work spent on bodies that are then refused or given up, which no rate limit counts."""

import math
from collections.abc import Callable

from accounts.callers import Caller
from llmflow.core.allowances import Allowances
from proxy.errors import ApiError

MIB = 1024 * 1024
ALLOWANCE_BYTES = 64 * MIB
BYTES_PER_SECOND = MIB
# What one body counts for. With no most, a single large one could shut its sender out for minutes.
LEAST_BYTES, MOST_BYTES = MIB // 16, 16 * MIB
# What a second of an audio decoder counts for. So one sender can waste a quarter of one at most.
DECODING_BYTES = 4 * BYTES_PER_SECOND


class RefusedBodies:
    """Counted for each person in a team, so that a new key brings no new allowance."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._allowances = clock, Allowances(ALLOWANCE_BYTES, BYTES_PER_SECOND)

    def count(self, caller: Caller, size: int, status: int, decoding_seconds: float) -> None:
        # Clients are told to retry a 429, and many that do must not shut out their owner's other requests.
        size = min(size if status == 429 else max(size, LEAST_BYTES), MOST_BYTES) if status < 500 else 0
        amount = size + decoding_seconds * DECODING_BYTES
        self._allowances.spend((caller.team, caller.person), amount, self._clock())

    def require_allowance(self, caller: Caller) -> None:
        if (left := self._allowances.left((caller.team, caller.person), self._clock())) <= 0:
            wait = math.floor(-left / BYTES_PER_SECOND) + 1
            message = (
                "Too many of your requests have just been refused, so this one was not read. "
                f"See their errors, and try again in {wait} s."
            )
            raise ApiError(429, "too_many_refusals", message, retry_after=wait)
