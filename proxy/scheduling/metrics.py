"""The dispatcher's state, read when Prometheus asks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import GaugeMetricFamily, Metric

from budgets.money import NANO

if TYPE_CHECKING:
    from proxy.scheduling.dispatcher import Dispatcher

_ORG_GAUGES = {
    "inflight": "Slots held",
    "inflight_borrowing": "Slots held beyond the reservation",
    "borrowed_fraction": "The part of the held slots that is borrowed",
    "reserved": "Slots reserved",
    "inflight_tokens": "Expected tokens of the running requests",
    "fairshare_usage": "Decayed usage, in GPU-hours",
    "fairshare_level": "Level fairshare; above 1 is under-served",
}


class SchedulingCollector:
    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        rows = list(self._org_rows())
        for name, description in _ORG_GAUGES.items():
            gauge = GaugeMetricFamily(f"llmflow_{name}", description, labels=["pool", "org"])
            for labels, values in rows:
                gauge.add_metric(labels, values[name])
            yield gauge
        healthy = GaugeMetricFamily("llmflow_upstream_healthy", "1 if it is in service", labels=["upstream"])
        active = GaugeMetricFamily("llmflow_upstream_inflight", "Slots in use", labels=["upstream"])
        for server in self._dispatcher.servers.values():
            healthy.add_metric([server.name], server.healthy)
            active.add_metric([server.name], server.active)
        yield from (healthy, active)

    def _org_rows(self) -> Iterator[tuple[list[str], dict[str, float]]]:
        now = self._dispatcher.clock()
        for name, pool in self._dispatcher.pools.items():
            for org, level in (dict.fromkeys(pool.borrowed, 0.0) | pool.levels(now)).items():
                held = pool.within[org] + pool.borrowed[org]
                yield (
                    [name, org],
                    {
                        "inflight": held,
                        "inflight_borrowing": pool.borrowed[org],
                        "borrowed_fraction": pool.borrowed[org] / held if held else 0,
                        "reserved": pool.reserved.get(org, 0),
                        "inflight_tokens": self._dispatcher.tokens_in_flight[name, org],
                        "fairshare_usage": pool.usage.of(org, now) / NANO,
                        "fairshare_level": level,
                    },
                )
