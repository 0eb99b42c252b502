"""Each key's requests a minute, tokens a minute and requests in flight, within one process."""

from collections.abc import Callable
from dataclasses import dataclass

from cachetools import LRUCache

from accounts.callers import RateLimits
from proxy.limits.rate_status import MINUTE, Limit, RateStatus

MAX_KEYS = 200_000


@dataclass(slots=True)
class _Buckets:
    """Token buckets, kept as what has been drawn, so that a raised limit has room at once."""

    at: float
    limits: RateLimits
    requests: float = 0.0
    tokens: float = 0.0
    in_flight: int = 0

    def refill(self, limits: RateLimits, now: float) -> None:
        if limits != self.limits:
            # What was drawn under a far higher limit would take days to come back at this one.
            self.requests = min(self.requests, limits.rpm or 0)
            self.tokens = min(self.tokens, limits.tpm or 0)
            self.limits = limits
        minutes, self.at = (now - self.at) / MINUTE, now
        self.requests = max(0.0, self.requests - minutes * limits.rpm) if limits.rpm else 0.0
        self.tokens = max(0.0, self.tokens - minutes * limits.tpm) if limits.tpm else 0.0

    def left(self, limits: RateLimits) -> tuple[float, float]:
        return (limits.rpm or 0) - self.requests, (limits.tpm or 0) - self.tokens

    def exceeded_limit(self, limits: RateLimits, tokens: int) -> Limit | None:
        if limits.rpm and self.requests + 1 > limits.rpm:
            return "rpm"
        # A request larger than the whole bucket runs when the bucket is full, and leaves a debt.
        if limits.tpm and self.tokens + min(tokens, limits.tpm) > limits.tpm:
            return "tpm"
        if limits.max_inflight and self.in_flight >= limits.max_inflight:
            return "max_inflight"
        return None


class LocalRates:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._keys: LRUCache[str, _Buckets] = LRUCache(MAX_KEYS)

    def take(self, key_id: str, limits: RateLimits, tokens: int) -> RateStatus:
        """Takes from all three limits, or from none. Settle each status that was not refused."""
        buckets = self._buckets(key_id, limits)
        if (refused_by := buckets.exceeded_limit(limits, tokens)) is None:
            buckets.requests += 1
            buckets.tokens += tokens
            buckets.in_flight += 1
        return RateStatus(key_id, limits, tokens, *buckets.left(limits), refused_by)

    def look(self, key_id: str, limits: RateLimits) -> RateStatus:
        """Takes nothing, for the headers of a request that is refused for another reason."""
        return RateStatus(key_id, limits, 0, *self._buckets(key_id, limits).left(limits), None)

    def settle(self, status: RateStatus, used_tokens: int) -> None:
        """Ends the request, and replaces its expected tokens with those that it used."""
        buckets = self._buckets(status.key_id, status.limits)
        buckets.in_flight = max(0, buckets.in_flight - 1)
        buckets.tokens = max(0.0, buckets.tokens + used_tokens - status.tokens)

    def _buckets(self, key_id: str, limits: RateLimits) -> _Buckets:
        now = self._clock()
        if not (buckets := self._keys.get(key_id)):
            buckets = self._keys[key_id] = _Buckets(now, limits)
        buckets.refill(limits, now)
        return buckets
