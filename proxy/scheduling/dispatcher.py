"""Keeps a queue for each pool in the catalogue."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry

from accounts.callers import Caller
from budgets.ledger.history import decayed_usage
from llmflow.core.config import Config
from llmflow.core.db.queries import run_query
from proxy.endpoints.prepared import PreparedRequest
from proxy.engines.catalogue import Catalogue
from proxy.engines.cluster import Cluster
from proxy.errors import unavailable
from proxy.limits.counters import Counters
from proxy.limits.redis_counters import RedisCounters
from proxy.models import SLOT_SECONDS
from proxy.scheduling.history import ShareHistory
from proxy.scheduling.metrics import QueueMetrics, SchedulingCollector
from proxy.scheduling.queue import PoolQueue
from proxy.scheduling.redis_queue import RedisQueue
from proxy.scheduling.tickets import TicketHolder


class Dispatcher:
    def __init__(
        self, cluster: Cluster, counters: Counters, clock: Callable[[], float], registry: CollectorRegistry
    ) -> None:
        self._cluster, self._counters, self._clock = cluster, counters, clock
        self.pools: dict[str, PoolQueue] = {}
        self.history = ShareHistory(self._slot_seconds)
        self.metrics = QueueMetrics(registry)
        registry.register(SchedulingCollector(self.pools))

    def configure(self, catalogue: Catalogue, config: Config) -> None:
        """Running requests go on. Waiting ones may use new servers, and are refused if none is left."""
        for name in self.pools.keys() - catalogue.pools.keys():
            self.pools.pop(name).withdraw()
        for pool in catalogue.pools.values():
            servers = [self._cluster.servers[entry.base_url] for entry in catalogue.servers_in(pool.name)]
            if pool.name in self.pools:
                self.pools[pool.name].configure(pool, servers, config)
            elif isinstance(self._counters, RedisCounters):
                self.pools[pool.name] = RedisQueue(pool, servers, config, self._clock, self._counters)
            else:
                self.pools[pool.name] = PoolQueue(pool, servers, config, self._clock)

    async def load_usage(self, half_life: float) -> None:
        for (pool, org), usage in (await run_query(decayed_usage, half_life)).items():
            self.charge(pool, org, usage)

    def close(self) -> None:
        for queue in self.pools.values():
            queue.stop_timer()

    def ticket_for(self, caller: Caller, request: PreparedRequest) -> TicketHolder:
        if not (upstreams := self._cluster.upstreams_of(request.model)):
            raise unavailable("no_healthy_upstream", "This model has just been moved or withdrawn.")
        return TicketHolder(self.pools[request.model.pool], upstreams, caller, request, self.metrics)

    def charge(self, pool: str, org: str, usage: float) -> None:
        if queue := self.pools.get(pool):
            queue.charge(org, usage)

    def _slot_seconds(self) -> Iterator[tuple[str, str, Sequence[float]]]:
        for pool, queue in self.pools.items():
            for org, seconds in queue.drain_slot_seconds().items():
                yield pool, org, [getattr(seconds, name) for name in SLOT_SECONDS]
