from collections import Counter as Counts
from collections.abc import Iterable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge

from proxy.batches.running.results import Result


class BatchMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        gauge = partial(Gauge, namespace="llmflow", registry=registry, multiprocess_mode="livesum")
        self._open = gauge("batches_open", "Batches that a process has taken up")
        self._waiting = gauge("batches_waiting", "Those of them that start no line", ["reason"])
        self._lines = Counter(
            "llmflow_batch_lines",
            "Lines whose result is stored",
            ["org", "team", "result"],
            registry=registry,
        )
        self._reasons: set[str] = set()

    def count_lines(self, stored: Iterable[Result]) -> None:
        kinds = Counts((result.record.org, result.record.team, result.has_failed) for result in stored)
        for (org, team, has_failed), count in kinds.items():
            self._lines.labels(org, team, "failed" if has_failed else "completed").inc(count)

    def set_batches(self, reasons: Iterable[str]) -> None:
        """One for each batch, which is empty unless it waits."""
        counts = Counts(reasons)
        self._open.set(counts.total())
        self._reasons |= counts.keys() - {""}
        for reason in self._reasons:
            self._waiting.labels(reason).set(counts[reason])
