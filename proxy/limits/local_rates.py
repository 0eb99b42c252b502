"""Each bucket's requests a minute, tokens a minute and requests in flight, within one process."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cachetools import LRUCache

from accounts.callers import Bucket, RateLimits
from proxy.limits.counters import Admission
from proxy.limits.rate_status import MINUTE, Limit, RateStatus, Standing

MAX_BUCKETS = 200_000


@dataclass(slots=True)
class _Level:
    """A bucket, kept as what has been drawn, so that a raised limit has room at once."""

    at: float
    # The limits last seen. It goes on refilling at these while its callers have none.
    rpm: int = 0
    tpm: int = 0
    requests: float = 0.0
    # What ended requests have used. It is apart from advances, so that giving one back clears no debt.
    tokens: float = 0.0
    advanced: int = 0
    # The part of `advanced` that has been refilled while those requests ran.
    prepaid: float = 0.0
    in_flight: int = 0
    # The tokens that the latest request asked for.
    asked: int = 0

    def refill(self, now: float) -> None:
        minutes, self.at = (now - self.at) / MINUTE, now
        self.requests = max(0.0, self.requests - minutes * self.rpm)
        self.tokens -= minutes * self.tpm
        if self.tokens < 0:
            self.tokens, self.prepaid = 0.0, min(self.advanced, self.prepaid - self.tokens)

    def follow(self, limits: RateLimits) -> None:
        """What was drawn under a far higher limit would take days to come back at a lowered one."""
        if limits.rpm:
            if limits.rpm < self.rpm:
                self.requests = min(self.requests, limits.rpm)
            self.rpm = limits.rpm
        if limits.tpm:
            if limits.tpm < self.tpm:
                self.tokens = min(self.tokens, limits.tpm)
            self.tpm = limits.tpm

    def standing(self, bucket: Bucket, tokens: int) -> Standing:
        (rpm, tpm, max_inflight), advances = bucket.room, self.advanced - self.prepaid
        exceeded: Limit | None = None
        if rpm and self.requests + 1 > rpm:
            exceeded = "rpm"
        # A request larger than the whole bucket runs when the bucket is full, and leaves a debt.
        elif tpm and self.tokens + advances + min(tokens, tpm) > tpm:
            exceeded = "tpm"
        elif max_inflight and self.in_flight >= max_inflight:
            exceeded = "max_inflight"
        return Standing(bucket, self.requests, self.tokens, advances, exceeded)


class _Running(NamedTuple):
    admission: Admission
    # One for each of its buckets.
    levels: list[_Level]
    since: float


class LocalRates:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._levels: LRUCache[str, _Level] = LRUCache(MAX_BUCKETS)
        self._running: dict[str, _Running] = {}

    def foresee(self, buckets: Sequence[Bucket]) -> RateStatus:
        """Refuses what has no room for the smallest request. The wait is for one like the latest."""
        standings, asked = [], 0
        for bucket in buckets:
            level = self._level(bucket)
            standings.append(level.standing(bucket, 0))
            asked = max(asked, level.asked)
        return RateStatus(standings, asked, is_taken=False)

    def look(self, admission: Admission) -> list[Standing]:
        standings = []
        for bucket in admission.buckets:
            level = self._level(bucket)
            level.asked = admission.tokens
            standings.append(level.standing(bucket, admission.tokens))
        return standings

    def adopt(self, status: RateStatus) -> None:
        """In place of `look`, for figures that were counted elsewhere."""
        for standing in status.standings:
            level = self._level(standing.bucket)
            level.requests, level.tokens, level.asked = standing.requests, standing.tokens, status.tokens
            level.prepaid = max(0.0, level.advanced - standing.advances)

    def take(self, admission: Admission) -> None:
        """Call it straight after `look` or `adopt`, and settle it."""
        levels = [self._levels[bucket.name] for bucket in admission.buckets]
        for bucket, level in zip(admission.buckets, levels, strict=True):
            level.in_flight += 1
            level.requests += bool(bucket.limits.rpm)
            level.advanced += admission.advance if bucket.limits.tpm else 0
        self._running[admission.id] = _Running(admission, levels, self._clock())

    def top_up(self, admission: Admission) -> Bucket | None:
        """Raises a running request's advance to this one, or returns a bucket that has no room for that."""
        if admission.id not in self._running:
            return None
        before, levels, since = self._running[admission.id]
        more, limited = admission.advance - before.advance, self._with_tpm(before, levels)
        for bucket, level in limited:
            excess = level.tokens + level.advanced - level.prepaid + more - level.tpm
            if excess >= admission.advance and excess >= self._largest_advance(bucket):
                return bucket
        for _, level in limited:
            level.advanced += more
        self._running[admission.id] = _Running(admission, levels, since)
        return None

    def settle(self, request_id: str, used_tokens: int) -> None:
        """Ends the request, and replaces its advance with the tokens that it used."""
        if not (running := self._running.pop(request_id, None)):
            return
        admission, levels, since = running
        for level in levels:
            level.in_flight -= 1
        for _, level in self._with_tpm(admission, levels):
            # Only what came in during its own run, or an idle request could save up for others' burst.
            paid = min(level.prepaid, admission.advance, (level.at - since) / MINUTE * level.tpm)
            level.tokens += max(0.0, used_tokens - paid)
            level.advanced -= admission.advance
            level.prepaid = min(level.prepaid - paid, level.advanced)

    @contextlib.contextmanager
    def in_flight(self, buckets: Sequence[Bucket]) -> Iterator[None]:
        levels = [self._levels[bucket.name] for bucket in buckets if bucket.name in self._levels]
        for level in levels:
            level.in_flight += 1
        try:
            yield
        finally:
            for level in levels:
                level.in_flight -= 1

    def _with_tpm(self, admission: Admission, levels: list[_Level]) -> list[tuple[Bucket, _Level]]:
        """They are refilled, but not given the request's limits, which may be out of date by now."""
        limited = [pair for pair in zip(admission.buckets, levels, strict=True) if pair[0].limits.tpm]
        for _, level in limited:
            level.refill(self._clock())
        return limited

    def _largest_advance(self, bucket: Bucket) -> int:
        return max(
            admission.advance
            for admission, _, _ in self._running.values()
            if any(other.name == bucket.name and other.limits.tpm for other in admission.buckets)
        )

    def _level(self, bucket: Bucket) -> _Level:
        now = self._clock()
        if not (level := self._levels.get(bucket.name)):
            level = self._levels[bucket.name] = _Level(now)
        level.refill(now)
        level.follow(bucket.limits)
        return level
