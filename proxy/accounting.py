"""The inference path's side of the ledger."""

from collections.abc import Callable, Iterator
from pathlib import Path

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from budgets.ledger import Ledger
from llmflow.config import Config
from proxy.estimates import Estimator


class Accounting:
    def __init__(
        self, config: Config, data_dir: Path, clock: Callable[[], float], registry: CollectorRegistry
    ) -> None:
        self.ledger = Ledger(data_dir / "spool", config.store)
        self.estimator = Estimator()
        registry.register(self)

    async def start(self) -> None:
        self.ledger.spool.adopt_orphans()
        await self.ledger.flush()

    async def run(self) -> None:
        await self.ledger.run()

    async def close(self) -> None:
        await self.ledger.close()

    def problem(self) -> str | None:
        """Why new requests are being refused, if they are."""
        if not self.ledger.spool.has_room():
            return "the spool has no room for another record"
        return None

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
