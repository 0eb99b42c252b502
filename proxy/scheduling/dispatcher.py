"""The pools and their servers, as the configuration lays them out."""

import asyncio
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry

from accounts.callers import Caller
from accounts.database import run_query
from budgets.ledger.history import decayed_usage
from llmflow.config import Config
from llmflow.config.schema import Model
from llmflow.config.secrets import read_secret
from proxy.models import SLOT_SECONDS
from proxy.request import Request
from proxy.scheduling.history import ShareHistory
from proxy.scheduling.metrics import QueueMetrics, SchedulingCollector
from proxy.scheduling.places import Place
from proxy.scheduling.pools import PoolQueue
from proxy.scheduling.servers import Server
from proxy.upstream.client import Target


class Dispatcher:
    def __init__(self, config: Config, clock: Callable[[], float], registry: CollectorRegistry) -> None:
        self._config = config
        self.servers = {base_url: Server(base_url, config, clock) for base_url in config.servers}
        self.pools = {
            pool.name: PoolQueue(pool, self._servers_of(pool.name), config, clock)
            for pool in config.pools.values()
        }
        self._targets = {model.name: dict(self._targets_of(model)) for model in config.models.values()}
        self.history = ShareHistory(self._slot_seconds)
        self.metrics = QueueMetrics(registry)
        registry.register(SchedulingCollector(self.pools))

    async def start(self) -> None:
        for (pool, org), usage in (await run_query(decayed_usage, self._config.fairshare.half_life)).items():
            if pool in self.pools:
                self.charge(pool, org, usage)
        # Before the first request, which would otherwise queue inside the engine.
        await asyncio.gather(*(server.count_slots() for server in self.servers.values()))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.history.run())
            for server in self.servers.values():
                tasks.create_task(server.watch())

    async def close(self) -> None:
        for queue in self.pools.values():
            queue.stop_timer()
        for server in self.servers.values():
            await server.client.close()
        await self.history.flush()

    def place(self, caller: Caller, request: Request) -> Place:
        model = request.model
        return Place(self.pools[model.pool], self._targets[model.name], caller, request, self.metrics)

    def charge(self, pool: str, org: str, usage: float) -> None:
        self.pools[pool].charge(org, usage)

    def _servers_of(self, pool: str) -> list[Server]:
        return [server for server in self.servers.values() if server.pool == pool]

    def _targets_of(self, model: Model) -> Iterator[tuple[str, Target]]:
        for upstream in model.upstreams.values():
            server, key_file = self.servers[upstream.base_url], upstream.key_file or model.key_file
            key = read_secret(key_file, self._config) if key_file else None
            target = Target(upstream.name, server.client, key)
            if model.engine == "llamacpp" and server.max_active is None:
                server.asks_through = target
            yield server.name, target

    def _slot_seconds(self) -> Iterator[tuple[str, str, Sequence[float]]]:
        for pool, queue in self.pools.items():
            for org, seconds in queue.drain_slot_seconds().items():
                yield pool, org, [getattr(seconds, name) for name in SLOT_SECONDS]
