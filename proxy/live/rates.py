"""Each key's requests a minute, tokens a minute and requests in flight, within one process."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from accounts.callers import RateLimits
from proxy.live.allowance import MINUTE, Allowance, Limit

MAX_KEYS = 200_000


@dataclass(slots=True)
class _Spent:
    """Token buckets, kept as what has been drawn, so that a raised limit has room at once."""

    at: float
    limits: RateLimits
    requests: float = 0.0
    tokens: float = 0.0
    in_flight: int = 0

    def refill(self, limits: RateLimits, now: float) -> None:
        if limits != self.limits:
            # What was drawn under a far higher limit would take days to come back at this one.
            self.requests, self.tokens = (
                min(self.requests, limits.rpm or 0),
                min(self.tokens, limits.tpm or 0),
            )
            self.limits = limits
        minutes, self.at = (now - self.at) / MINUTE, now
        self.requests = max(0.0, self.requests - minutes * limits.rpm) if limits.rpm else 0.0
        self.tokens = max(0.0, self.tokens - minutes * limits.tpm) if limits.tpm else 0.0

    def left(self, limits: RateLimits) -> tuple[float, float]:
        return (limits.rpm or 0) - self.requests, (limits.tpm or 0) - self.tokens

    def obstacle(self, limits: RateLimits, tokens: int) -> Limit | None:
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
        self._keys: OrderedDict[str, _Spent] = OrderedDict()

    def take(self, key_id: str, limits: RateLimits, tokens: int) -> Allowance:
        """Takes from all three limits, or from none. Settle each allowance that was not refused."""
        spent = self._spent(key_id, limits)
        if (refused_by := spent.obstacle(limits, tokens)) is None:
            spent.requests += 1
            spent.tokens += tokens
            spent.in_flight += 1
        return Allowance(key_id, limits, tokens, *spent.left(limits), refused_by)

    def look(self, key_id: str, limits: RateLimits) -> Allowance:
        """Takes nothing, for the headers of a request that is refused for another reason."""
        return Allowance(key_id, limits, 0, *self._spent(key_id, limits).left(limits), None)

    def settle(self, allowance: Allowance, used_tokens: int) -> None:
        """Ends the request, and replaces its expected tokens with those that it used."""
        spent = self._spent(allowance.key_id, allowance.limits)
        spent.in_flight = max(0, spent.in_flight - 1)
        spent.tokens = max(0.0, spent.tokens + used_tokens - allowance.tokens)

    def _spent(self, key_id: str, limits: RateLimits) -> _Spent:
        now = self._clock()
        if spent := self._keys.get(key_id):
            self._keys.move_to_end(key_id)
        else:
            spent = self._keys[key_id] = _Spent(now, limits)
            if len(self._keys) > MAX_KEYS:
                self._keys.popitem(last=False)
        spent.refill(limits, now)
        return spent
