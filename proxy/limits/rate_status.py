"""A caller's rate limits as one request found them, and the headers and refusal that follow."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from accounts.callers import Bucket
from proxy.errors import ApiError

MINUTE = 60
CODE = "rate_limit_exceeded"
# The wait that is advised while only running requests are in the way, since any of them may end now.
SHORT_WAIT = 1

Limit = Literal["rpm", "tpm", "max_inflight"]

_UNITS = {"rpm": "requests a minute", "tpm": "tokens a minute", "max_inflight": "requests at once"}


class Standing(NamedTuple):
    """What was drawn from one bucket when a request came."""

    bucket: Bucket
    requests: float
    tokens: float
    # What running requests have taken from `tpm`, and may yet give back.
    advances: float
    exceeded: Limit | None = None

    def wait_for(self, tokens: int) -> float:
        """The seconds until what has been used leaves room. Running requests do not count."""
        (rpm, tpm, _), room = self.bucket.limits, self.bucket.room
        for_request = for_tokens = 0.0
        if rpm and room.rpm:
            for_request = _seconds_to_refill(self.requests + 1 - room.rpm, rpm)
        if tpm and room.tpm:
            for_tokens = _seconds_to_refill(self.tokens + min(tokens, room.tpm) - room.tpm, tpm)
        return max(for_request, for_tokens)


class RateStatus(NamedTuple):
    standings: Sequence[Standing]
    # The tokens that the request is likely to use.
    tokens: int
    is_taken: bool

    def headers(self) -> dict[bytes, bytes]:
        """For each limit, those of the bucket that has least left."""
        least: dict[bytes, tuple[float, int]] = {}
        for bucket, requests, tokens, advances, _ in self.standings:
            for name, limit, drawn in (
                (b"requests", bucket.limits.rpm, requests + self.is_taken),
                (b"tokens", bucket.limits.tpm, tokens + advances + self.is_taken * self.tokens),
            ):
                if limit and (name not in least or limit - drawn < least[name][0]):
                    least[name] = (limit - drawn, limit)
        headers = {}
        for name, (left, limit) in least.items():
            headers[b"x-ratelimit-limit-" + name] = b"%d" % limit
            headers[b"x-ratelimit-remaining-" + name] = b"%d" % max(0, left)
            headers[b"x-ratelimit-reset-" + name] = b"%ds" % math.ceil(
                _seconds_to_refill(limit - left, limit)
            )
        return headers

    def require_room(self) -> None:
        """Raises the refusal, if a limit was exceeded."""
        for standing in self.standings:
            if limit := standing.exceeded:
                wait = max(other.wait_for(self.tokens) for other in self.standings)
                is_held = limit == "tpm" and not standing.wait_for(self.tokens)
                held = " Running requests hold the rest; a lower max_tokens holds less." if is_held else ""
                wait = max(wait, SHORT_WAIT)
                message = f"{_describe(standing.bucket, limit)}{held} Try again in {math.ceil(wait)} s."
                raise ApiError(429, CODE, message, retry_after=wait)


def top_up_refusal(bucket: Bucket) -> ApiError:
    message = f"{_describe(bucket, 'tpm')} Send fewer at once, or set max_tokens."
    return ApiError(429, CODE, message, retry_after=SHORT_WAIT)


def _describe(bucket: Bucket, limit: Limit) -> str:
    who = "Your calls in this team are together" if bucket.is_shared else "This key is"
    half = ", and a batch leaves room for other calls" if bucket.leaves_half else ""
    return f"{who} limited to {getattr(bucket.limits, limit)} {_UNITS[limit]} ({limit}){half}."


def _seconds_to_refill(amount: float, per_minute: int) -> float:
    return max(0.0, amount) * MINUTE / per_minute
