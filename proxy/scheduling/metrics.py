"""The queues for Prometheus: what happened in them, and their state when it asks."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric

from budgets.ledger import Record
from budgets.money import NANO
from fairshare.snapshot import OrgSnapshot, Snapshot
from fairshare.tickets import Reason
from proxy.engines.breaker import State
from proxy.scheduling.queue import PoolQueue

WAIT_BUCKETS = (0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)

_ORG_GAUGES: dict[str, tuple[str, Callable[[OrgSnapshot], float]]] = {
    "inflight": ("Slots held", lambda org: org.held),
    "inflight_borrowing": ("Slots held at a borrower's priority", lambda org: org.borrowed),
    "borrowed_fraction": ("The borrowed part of the held slots", lambda org: org.borrowed / (org.held or 1)),
    "inflight_tokens": ("Expected tokens of the running requests", lambda org: org.tokens),
    "reserved": ("Slots reserved", lambda org: org.reserved),
    "queue_depth": ("Requests waiting", lambda org: org.waiting),
    "queue_paused": ("Waiting requests whose answer has begun", lambda org: org.paused),
    "fairshare_usage": ("Decayed usage, in GPU-hours", lambda org: org.usage / NANO),
    "fairshare_level": ("Level fairshare; above 1 is under-served", lambda org: org.level),
}

Pools = list[tuple[PoolQueue, Snapshot]]


class QueueMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        counter = partial(Counter, namespace="llmflow", registry=registry)
        histogram = partial(Histogram, namespace="llmflow", buckets=WAIT_BUCKETS, registry=registry)
        whose = ("pool", "org")
        self._waits = histogram("queue_wait_seconds", "Each stay in the queue, however it ended", whose)
        self._first_tokens = histogram(
            "time_to_first_token_seconds", "From a stream's arrival to its first event", ["model", "org"]
        )
        self._reclaims = counter("reclaims", "Requests stopped so that another could run", whose)
        self._shed = counter("shed", "Requests turned away by a full queue", whose)
        self._timeouts = counter("queue_timeouts", "Requests that waited too long", whose)

    def count_wait(self, record: Record, seconds: float) -> None:
        _observe_soon(self._waits, seconds, record.pool, record.org)

    def count_first_token(self, record: Record) -> None:
        _observe_soon(self._first_tokens, (record.first_token_ms or 0) / 1000, record.model, record.org)

    def count_reclaim(self, record: Record) -> None:
        self._reclaims.labels(record.pool, record.org).inc()

    def count_refusal(self, pool: str, org: str, reason: Reason) -> None:
        if reason in (Reason.SHED, Reason.TIMEOUT):
            (self._shed if reason is Reason.SHED else self._timeouts).labels(pool, org).inc()


def _observe_soon(histogram: Histogram, seconds: float, *labels: str) -> None:
    """On the loop's next turn, when what is about to be sent has gone."""
    asyncio.get_running_loop().call_soon(lambda: histogram.labels(*labels).observe(seconds))


class SchedulingCollector:
    def __init__(self, pools: Mapping[str, PoolQueue]) -> None:
        self._pools = pools

    def collect(self) -> Iterator[Metric]:
        pools = [(queue, queue.snapshot()) for queue in self._pools.values()]
        yield from _pool_gauges(pools)
        yield from _org_gauges(pools)
        yield from _server_gauges(pools)


def _gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"llmflow_{name}", description, labels=labels)


def _pool_gauges(pools: Pools) -> Iterator[Metric]:
    capacity = _gauge("pool_capacity", "Slots, with the servers that are in service", "pool")
    size = _gauge("queue_bytes", "The size of the waiting requests", "pool")
    schedules = _gauge("schedules_pool", "1 on the replica that runs the pool's scheduler", "pool")
    for queue, snapshot in pools:
        schedules.add_metric([queue.name], queue.is_scheduling)
        capacity.add_metric([queue.name], snapshot.capacity)
        size.add_metric([queue.name], snapshot.waiting_bytes)
    yield from (capacity, size, schedules)


def _org_gauges(pools: Pools) -> Iterator[Metric]:
    orgs = [(queue, name, org) for queue, snapshot in pools for name, org in snapshot.orgs.items()]
    for series, (description, value_of) in _ORG_GAUGES.items():
        gauge = _gauge(series, description, "pool", "org")
        for queue, name, org in orgs:
            gauge.add_metric([queue.name, name], value_of(org))
        yield gauge
    quota = _gauge("quota", "Its share of the capacity in service, in slots", "pool", "org")
    for queue, snapshot in pools:
        for name, org in snapshot.orgs.items():
            quota.add_metric([queue.name, name], round(org.share * snapshot.capacity, 6))
    yield quota


def _server_gauges(pools: Pools) -> Iterator[Metric]:
    # Two models may each have an upstream of the same name, so the address tells them apart.
    labels = ("pool", "upstream", "base_url")
    healthy = _gauge("upstream_healthy", "1 unless its breaker is open", *labels)
    active = _gauge("upstream_inflight", "Slots in use", *labels)
    breaker = _gauge("upstream_breaker_state", "1 for the state that its breaker is in", *labels, "state")
    for queue, snapshot in pools:
        for url, server in queue.servers.items():
            which = [queue.name, server.upstream, url]
            healthy.add_metric(which, server.breaker.state is not State.OPEN)
            active.add_metric(which, snapshot.servers[url].held)
            for state in State:
                breaker.add_metric([*which, state], server.breaker.state is state)
    yield from (healthy, active, breaker)
