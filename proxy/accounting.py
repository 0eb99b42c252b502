"""The inference path's side of the ledger and the budgets."""

import asyncio
from collections.abc import Callable, Iterator
from pathlib import Path

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from accounts.database import DatabaseUnavailable, run_query
from budgets import alerts
from budgets.ledger import Ledger, retention
from budgets.selectors import spend_by_period
from llmflow.config import Config
from proxy.enforcement import Budgets
from proxy.errors import unavailable
from proxy.estimates import Estimator
from proxy.live import Live, LocalLive

# Any key may ask for its spend, on the same threads that store records and look up keys.
MAX_SPEND_QUERIES = 64


class Accounting:
    def __init__(
        self, config: Config, data_dir: Path, clock: Callable[[], float], registry: CollectorRegistry
    ) -> None:
        self.ledger = Ledger(data_dir / "spool", config.store)
        self.estimator = Estimator()
        self.live: Live = LocalLive(clock)
        self.budgets = Budgets(config, clock, self.ledger, self.live)
        self._spend_queries = asyncio.Semaphore(MAX_SPEND_QUERIES)
        registry.register(self)

    async def start(self) -> None:
        self.ledger.spool.adopt_orphans()
        await self.budgets.start()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as loops:
            for loop in (self.ledger.run, self.budgets.run, alerts.run, retention.run):
                loops.create_task(loop())

    async def close(self) -> None:
        self.budgets.close()
        await self.ledger.close()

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

    def collect(self) -> Iterator[Metric]:
        ledger = self.ledger
        yield GaugeMetricFamily(
            "llmflow_accounting_queue_length", "Records in the spool", ledger.spool.backlog
        )
        yield CounterMetricFamily(
            "llmflow_accounting_written", "Records stored in the database", ledger.written
        )
        yield CounterMetricFamily(
            "llmflow_accounting_failed", "Batches to be tried again", ledger.failed_writes
        )
        yield CounterMetricFamily(
            "llmflow_accounting_dropped", "Records that the disk refused", ledger.dropped
        )
