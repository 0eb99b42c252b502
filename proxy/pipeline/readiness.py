"""What /healthz says, as a metric. A replica that a load balancer has set aside gets no request to count."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Gauge

from llmflow.core.jobs import Job

UPDATE_SECONDS = 1


def job(problem: Callable[[], str | None], registry: CollectorRegistry) -> Job:
    unavailable = Gauge(
        "llmflow_unavailable",
        "1 while new requests are refused",
        registry=registry,
        multiprocess_mode="livemax",
    )

    async def update() -> None:
        unavailable.set(problem() is not None)

    return Job("watch-readiness", update, UPDATE_SECONDS, at_start=True)
