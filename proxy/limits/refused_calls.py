"""The rate limits that have just refused a call, and that batches therefore leave alone for a while.

Lines keep to half of a limit, which is usually room enough. But one line fills a limit of 1, and may fill
`tpm`, and the next would take its place before a client could try again.
"""

from collections.abc import Callable, Sequence
from typing import Any, get_args

from cachetools import TLRUCache

from accounts.callers import Bucket
from proxy.limits.rate_status import MINUTE, Limit, RateStatus

# How long the room is kept once the limit has refilled.
KEPT_SECONDS = 30
MAX_LIMITS = 10_000


class RefusedCalls:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._until: TLRUCache[tuple[str, Limit], float] = TLRUCache(
            MAX_LIMITS, lambda limit, until, now: until, clock
        )
        self.tell_others: Callable[..., Any] = lambda *refusal: None
        self.on_refusal: Callable[[], None] = lambda: None

    def note(self, rates: RateStatus) -> None:
        for standing in rates.standings:
            bucket, limit = standing.bucket, standing.exceeded
            if limit and (limit == "tpm" or getattr(bucket.limits, limit) == 1):
                seconds = min(standing.wait_for(rates.tokens), MINUTE) + KEPT_SECONDS
                # A flood of refusals is passed on once a second.
                if self._clock() + seconds >= self._until.get((bucket.name, limit), 0) + 1:
                    self.hear(bucket.name, limit, seconds)
                    self.tell_others(bucket.name, limit, seconds)

    def hear(self, bucket: str, limit: Limit, seconds: float) -> None:
        self._until[bucket, limit] = self._clock() + seconds
        self.on_refusal()

    def limits_among(self, buckets: Sequence[Bucket]) -> set[Limit]:
        return {limit for each in buckets for limit in get_args(Limit) if (each.name, limit) in self._until}
