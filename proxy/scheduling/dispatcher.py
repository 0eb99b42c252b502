"""Keeps a queue for each pool in the catalogue."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from prometheus_client import CollectorRegistry

from accounts.callers import Caller
from accounts.models.names import NO_RENAMES, Names
from budgets.ledger.history import decayed_usage
from fairshare.usage import DecayedUsage
from llmflow.core.config import Config
from llmflow.core.config.schema import Model
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job
from proxy.endpoints.prepared import PreparedRequest
from proxy.engines.catalogue import Catalogue
from proxy.engines.client import UpstreamClient
from proxy.engines.cluster import Cluster
from proxy.errors import shutting_down, unavailable
from proxy.limits.counters import Counters
from proxy.limits.redis_counters import RedisCounters
from proxy.models import SLOT_SECONDS
from proxy.scheduling import long_requests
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
        self._names = NO_RENAMES
        # A pool that leaves the catalogue stays here, so that it can return with its usage and its slots.
        self._by_first_name: dict[str, PoolQueue] = {}
        # What the ledger had when this process started, until its pool is in the catalogue.
        self._earlier_usage: dict[str, DecayedUsage] = {}
        self._is_stopping = False
        self.history = ShareHistory(self._slot_seconds)
        measure = partial(long_requests.measure, self.pools)
        self.capacity_job = Job("measure-capacity", measure, long_requests.INTERVAL_SECONDS, at_start=True)
        self.metrics = QueueMetrics(registry)
        registry.register(SchedulingCollector(self.pools))

    def configure(self, catalogue: Catalogue, config: Config) -> None:
        """Running requests go on. Waiting ones may use new servers, and are refused if none is left."""
        self._catalogue, self._config, names, queues = catalogue, config, self._names, self._by_first_name
        pools = {names.first("pool", name): pool for name, pool in catalogue.pools.items()}
        for gone in queues.keys() - pools.keys():
            queues[gone].withdraw()
        self.pools.clear()
        for first_name, pool in pools.items():
            servers = [self._cluster.servers[entry.base_url] for entry in catalogue.servers_in(pool.name)]
            if first_name not in queues:
                queues[first_name] = self._new_queue(first_name)
                queues[first_name].is_stopping = self._is_stopping
            queues[first_name].configure(pool, servers, config, names)
            self.pools[pool.name] = queues[first_name]
            if usage := self._earlier_usage.pop(first_name, None):
                queues[first_name].restore_usage(usage.totals(self._clock()))

    def follow_renames(self, names: Names) -> None:
        self._names = names
        self.configure(self._catalogue, self._config)

    async def load_usage(self, half_life: float) -> None:
        for (pool, org), usage in (await run_query(decayed_usage, half_life)).items():
            earlier = self._earlier_usage.setdefault(self._names.first("pool", pool), DecayedUsage(half_life))
            earlier.charge(self._names.first("org", org), usage, self._clock())
        self.configure(self._catalogue, self._config)

    def stop_admitting(self) -> None:
        self._is_stopping = True
        for queue in self._by_first_name.values():
            queue.stop_admitting()

    def close(self) -> None:
        for queue in self._by_first_name.values():
            queue.stop_timer()

    def ticket_for(self, caller: Caller, request: PreparedRequest, endpoint: str) -> TicketHolder:
        if self._is_stopping:
            raise shutting_down()
        queue, upstreams = self.place_of(request.model)
        if not upstreams:
            raise unavailable("no_healthy_upstream", "No server is running this model at the moment.")
        return TicketHolder(queue, upstreams, caller, request, endpoint, self.metrics)

    def place_of(self, model: Model) -> tuple[PoolQueue, Mapping[str, UpstreamClient]]:
        if not self._cluster.has(model):
            raise unavailable("no_healthy_upstream", "This model has just been moved or withdrawn.")
        return self._by_first_name[self._names.first("pool", model.pool)], self._cluster.upstreams_of(model)

    def charge(self, pool: str, org: str, usage: float) -> None:
        if queue := self._by_first_name.get(self._names.first("pool", pool)):
            queue.charge(self._names.first("org", org), usage)

    def _new_queue(self, first_name: str) -> PoolQueue:
        if isinstance(self._counters, RedisCounters):
            return RedisQueue(first_name, self._clock, self._counters)
        return PoolQueue(first_name, self._clock)

    def _slot_seconds(self) -> Iterator[tuple[str, str, Sequence[float]]]:
        for queue in self._by_first_name.values():
            for org, seconds in queue.drain_slot_seconds().items():
                yield queue.name, org, [getattr(seconds, name) for name in SLOT_SECONDS]
