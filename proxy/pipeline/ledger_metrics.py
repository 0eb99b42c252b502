"""Copies the ledger's plain counts into metrics, since only those can be summed over the workers."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric

from budgets.ledger import Ledger
from llmflow.core.jobs import Job
from proxy.limits.budgets import Budgets

UPDATE_SECONDS = 0.5


class LedgerMetrics:
    def __init__(self, ledger: Ledger, budgets: Budgets, registry: CollectorRegistry) -> None:
        counter = partial(Counter, namespace="llmflow_accounting", registry=registry)
        gauge = partial(Gauge, namespace="llmflow", registry=registry)
        self._ledger, self._budgets = ledger, budgets
        # Registered before the metrics, so that a scrape calls `collect` first and sees fresh values.
        registry.register(self)
        self._counters = (
            counter("written", "Records stored in the database"),
            counter("failed", "Batches to be tried again"),
            counter("dropped", "Records that the disk refused"),
        )
        self._copied = (0, 0, 0)
        self._backlog = gauge("accounting_queue_length", "Records in the spool", multiprocess_mode="livesum")
        self._stale = gauge(
            "budgets_stale", "1 while the budgets cannot be read", multiprocess_mode="livemax"
        )
        self.job = Job("update-metrics", self._update, UPDATE_SECONDS, at_start=True, at_stop=True)

    async def _update(self) -> None:
        self.collect()

    def collect(self) -> list[Metric]:
        ledger = self._ledger
        counts = (ledger.written, ledger.failed_writes, ledger.dropped)
        for counter, count, copied in zip(self._counters, counts, self._copied, strict=True):
            counter.inc(count - copied)
        self._copied = counts
        self._backlog.set(ledger.spool.backlog)
        self._stale.set(self._budgets.are_stale)
        return []
