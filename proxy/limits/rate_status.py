"""A key's rate limits as one request found them, and the headers and refusal that follow."""

import math
from dataclasses import dataclass
from typing import Literal

from accounts.callers import RateLimits
from proxy.errors import ApiError

MINUTE = 60

Limit = Literal["rpm", "tpm", "max_inflight"]


@dataclass(frozen=True, slots=True)
class RateStatus:
    key_id: str
    limits: RateLimits
    # The tokens asked for, which were taken unless the request was refused.
    tokens: int
    requests_left: float
    tokens_left: float
    refused_by: Limit | None

    def headers(self) -> dict[bytes, bytes]:
        headers = {}
        rpm, tpm, _ = self.limits
        for name, limit, left in ((b"requests", rpm, self.requests_left), (b"tokens", tpm, self.tokens_left)):
            if limit:
                headers[b"x-ratelimit-limit-" + name] = b"%d" % limit
                headers[b"x-ratelimit-remaining-" + name] = b"%d" % max(0, left)
                headers[b"x-ratelimit-reset-" + name] = b"%ds" % math.ceil(_seconds_until(limit, left, limit))
        return headers

    @property
    def refusal(self) -> ApiError | None:
        rpm, tpm, max_inflight = self.limits
        if self.refused_by == "rpm" and rpm:
            limit, wait = f"{rpm} requests a minute", _seconds_until(1, self.requests_left, rpm)
        elif self.refused_by == "tpm" and tpm:
            limit = f"{tpm} tokens a minute"
            wait = _seconds_until(min(self.tokens, tpm), self.tokens_left, tpm)
        elif self.refused_by:
            limit, wait = f"{max_inflight} requests at once", 1
        else:
            return None
        message = f"This key is limited to {limit} ({self.refused_by}). Try again in {math.ceil(wait)} s."
        return ApiError(429, "rate_limit_exceeded", message, retry_after=wait)


def _seconds_until(wanted: float, left: float, per_minute: int) -> float:
    return max(0.0, wanted - left) * MINUTE / per_minute
