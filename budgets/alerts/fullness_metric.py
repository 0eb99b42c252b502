"""How full each organisation's and team's budgets are, for Prometheus."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator

from django.utils import timezone
from prometheus_client import CollectorRegistry
from prometheus_client.core import GaugeMetricFamily, Metric

from budgets.fullness import scope_in_service
from budgets.models import Budget, ScopeKind
from budgets.reports.scope_spend import with_spend
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from llmflow.core.jobs import Job

# However often the metrics are scraped, the budgets are read at most once in this time.
FRESH_SECONDS = 10
# A scrape waits this long for them, so that a database that hangs costs it no other metric.
WAIT_SECONDS = 0.3
LABELS = ("kind", "org", "team", "model", "label", "period")

Sample = tuple[list[str], float]


class FullnessMetric:
    """Read from the database, so that every replica reports the spend of all, and only when it is scraped."""

    def __init__(self, registry: CollectorRegistry, clock: Callable[[], float]) -> None:
        self._clock, self._asked_at = clock, -math.inf
        self._samples: list[Sample] = []
        self._is_read = asyncio.Event()
        self.job = Job("read-budget-fullness", self._read, None)
        registry.register(self)

    async def refresh(self) -> None:
        if self._clock() - self._asked_at >= FRESH_SECONDS:
            self._asked_at = self._clock()
            self._is_read.clear()
            self.job.wake()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_read.wait(), WAIT_SECONDS)

    def collect(self) -> Iterator[Metric]:
        family = GaugeMetricFamily(
            "llmflow_budget_used_fraction", "A budget's spend over its limit", labels=LABELS
        )
        for labels, fraction in self._samples:
            family.add_metric(labels, fraction)
        yield family

    async def _read(self) -> None:
        try:
            self._samples = await run_query(_samples)
        except DatabaseUnavailable:
            self._samples = []
            raise
        finally:
            self._is_read.set()


def _samples() -> list[Sample]:
    now = timezone.now()
    shown = Budget.objects.filter(scope_in_service(now), kind__in=[ScopeKind.ORG, ScopeKind.TEAM])
    return [
        (_labels(budget), budget.spent / budget.effective_limit)
        for budget in with_spend(shown, now).select_related("team__org")
        if budget.effective_limit and budget.is_in_force_at(now.timestamp())
    ]


def _labels(budget: Budget) -> list[str]:
    org, team = (budget.team.org, budget.team.name) if budget.team else (budget.org, "")
    return [budget.kind, str(org), team, budget.model, budget.label, budget.period]
