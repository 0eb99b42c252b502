"""The inference path's side of the ledger and the budgets."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric

from budgets import alerts
from budgets.ledger import Ledger, retention
from budgets.reports.scope_spend import spend_by_period
from llmflow.core.config import Config
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from proxy.enforcement import Budgets
from proxy.errors import unavailable
from proxy.estimates import Estimator
from proxy.live import Live

# Any key may ask for its spend, on the same threads that store records and look up keys.
MAX_SPEND_QUERIES = 64
METRICS_SECONDS = 0.5


class Accounting:
    def __init__(
        self,
        config: Config,
        data_dir: Path,
        live: Live,
        clock: Callable[[], float],
        registry: CollectorRegistry,
    ) -> None:
        self.ledger = Ledger(data_dir / "spool", config.store, before_storing=live.settled)
        self.estimator = Estimator()
        self.live = live
        self.budgets = Budgets(config, clock, self.ledger, self.live)
        self._spend_queries = asyncio.Semaphore(MAX_SPEND_QUERIES)
        self._metrics = AccountingMetrics(self.ledger, self.budgets, registry)

    async def start(self) -> None:
        self.ledger.spool.adopt_orphans()
        await self.budgets.start()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as loops:
            for loop in (self.ledger.run, self.budgets.run, self._metrics.run, alerts.run, retention.run):
                loops.create_task(loop())

    async def close(self) -> None:
        self.budgets.close()
        await self.ledger.close()
        self._metrics.update()

    async def spend_of(self, scope: str, now: float) -> dict[str, int]:
        if self._spend_queries.locked():
            raise unavailable("overloaded", "Too many clients are asking for their spend.")
        try:
            async with self._spend_queries:
                return await run_query(spend_by_period, scope, now)
        except DatabaseUnavailable:
            raise unavailable("database_unavailable", "The gateway cannot read this key's spend.") from None

    def problem(self) -> str | None:
        """Why new requests are being refused, if they are."""
        if not self.ledger.spool.has_room():
            return "the spool has no room for another record"
        return "the budgets cannot be read from the database" if self.budgets.are_stale else None


class AccountingMetrics:
    """Copies the ledger's plain counts into metrics, since only those can be summed over the workers."""

    def __init__(self, ledger: Ledger, budgets: Budgets, registry: CollectorRegistry) -> None:
        def counter(name: str, description: str) -> Counter:
            return Counter(f"llmflow_accounting_{name}", description, registry=registry)

        def gauge(name: str, description: str, mode: Literal["livesum", "livemax"]) -> Gauge:
            return Gauge(f"llmflow_{name}", description, registry=registry, multiprocess_mode=mode)

        self._ledger, self._budgets = ledger, budgets
        # Ahead of the metrics, so that the worker that is scraped shows its own as they are now.
        registry.register(self)
        self._counters = (
            counter("written", "Records stored in the database"),
            counter("failed", "Batches to be tried again"),
            counter("dropped", "Records that the disk refused"),
        )
        self._copied = (0, 0, 0)
        self._backlog = gauge("accounting_queue_length", "Records in the spool", "livesum")
        self._stale = gauge("budgets_stale", "1 while requests are refused for want of budgets", "livemax")

    async def run(self) -> None:
        while True:
            self.update()
            await asyncio.sleep(METRICS_SECONDS)

    def update(self) -> None:
        ledger = self._ledger
        counts = (ledger.written, ledger.failed_writes, ledger.dropped)
        for counter, count, copied in zip(self._counters, counts, self._copied, strict=True):
            counter.inc(count - copied)
        self._copied = counts
        self._backlog.set(ledger.spool.backlog)
        self._stale.set(self._budgets.are_stale)

    def collect(self) -> list[Metric]:
        self.update()
        return []
