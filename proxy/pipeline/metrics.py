"""What requests did, for Prometheus. Every label comes from the configuration or the accounts."""

import asyncio
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from budgets.ledger import Record
from budgets.money import NANO
from proxy.engines.failures import UpstreamFailure
from proxy.errors import ApiError

SHORT_TIMES = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 1)
LONG_TIMES = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)

disable_created_metrics()


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        counter = partial(Counter, namespace="llmflow", registry=registry)
        histogram = partial(Histogram, namespace="llmflow", registry=registry)
        who = ("org", "team", "model")
        self._requests = counter("requests", "Requests by how they ended", (*who, "outcome", "status"))
        self._tokens = counter("tokens", "Tokens charged for", (*who, "kind"))
        self._gpu_hours = counter("gpu_hours", "GPU-hours charged", who)
        self._estimated = counter("usage_estimated", "Requests charged by an estimate", who)
        self._denied = counter("denied", "Requests that the gateway or an engine refused", ["reason"])
        self._retries = counter("upstream_retries", "Attempts repeated after failing", ["model", "upstream"])
        self._fallbacks = counter("fallbacks", "Requests given to another model", ["model", "fallback"])
        whose = ("pool", "org")
        self._pauses = counter("pauses", "Answers paused for a reclaim", whose)
        self._moves = counter("moves", "Answers that went on after their server died or left", whose)
        self._paused = counter("paused_seconds", "The gaps that pauses and moves left in answers", whose)
        self._lost = counter("reclaimed_slot_seconds", "Slot time lost to reclaims and moves", whose)
        self._overhead = histogram("overhead_seconds", "Time outside queue and engine", buckets=SHORT_TIMES)
        self._upstream = histogram("upstream_seconds", "Time at the engine", ["model"], buckets=LONG_TIMES)
        # Finding a series by its labels costs more than counting in it. The library keeps each for good too.
        self._series = cache(lambda metric, *labels: metric.labels(*labels))

    def count_request(self, record: Record, overhead_seconds: float, upstream_seconds: float) -> None:
        """Counts on the loop's next turn, when the client has its answer."""
        asyncio.get_running_loop().call_soon(self._count, record, overhead_seconds, upstream_seconds)

    def _count(self, record: Record, overhead_seconds: float, upstream_seconds: float) -> None:
        # Without a pool, the model's name is one that the client made up.
        who = (record.org, record.team, record.model if record.pool else "")
        self._series(self._requests, *who, record.outcome, record.status).inc()
        if not record.attempts:
            return
        self._overhead.observe(overhead_seconds)
        self._series(self._upstream, record.model).observe(upstream_seconds)
        self._series(self._gpu_hours, *who).inc(record.cost / NANO)
        if record.reclaims or record.moves:
            self._count_interruptions(record)
        if record.estimated:
            self._estimated.labels(*who).inc()
        for kind in ("prompt", "completion", "cached"):
            if tokens := getattr(record, f"{kind}_tokens"):
                self._series(self._tokens, *who, kind).inc(tokens)

    def _count_interruptions(self, record: Record) -> None:
        whose = (record.pool, record.org)
        self._pauses.labels(*whose).inc(record.pauses)
        self._moves.labels(*whose).inc(record.moves)
        self._paused.labels(*whose).inc(record.paused_ms / 1000)
        self._lost.labels(*whose).inc(record.reclaimed_slot_ms / 1000)

    def count_retry(self, record: Record, *, has_joined: bool) -> None:
        """Joined servers share a label, since a series is kept for good and they come by the thousand."""
        self._retries.labels(record.model, "(joined)" if has_joined else record.upstream).inc()

    def count_fallback(self, model: str, fallback: str) -> None:
        self._fallbacks.labels(model, fallback).inc()

    def count_error(self, error: ApiError) -> None:
        if not isinstance(error, UpstreamFailure):
            self._denied.labels(error.code).inc()
