"""The pools and their servers, as the configuration lays them out."""

import asyncio
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry

from accounts.callers import Caller
from budgets.ledger.history import decayed_usage
from llmflow.core.config import Config
from llmflow.core.config.schema import Model, Pool
from llmflow.core.config.secrets import read_secret
from llmflow.core.db.queries import run_query
from proxy.errors import unavailable
from proxy.live import Live, SharedLive
from proxy.models import SLOT_SECONDS
from proxy.request import Request
from proxy.scheduling.history import ShareHistory
from proxy.scheduling.metrics import QueueMetrics, SchedulingCollector
from proxy.scheduling.places import Place
from proxy.scheduling.pools import PoolQueue
from proxy.scheduling.servers import Server
from proxy.scheduling.shared import SharedQueue
from proxy.upstream.client import EngineClient, Target

# By the names of the model and the upstream.
EngineKeys = dict[tuple[str, str], str | None]


def engine_keys(config: Config) -> EngineKeys:
    return {
        (model.name, upstream.name): read_secret(file, config)
        if (file := upstream.key_file or model.key_file)
        else None
        for model in config.models.values()
        for upstream in model.upstreams.values()
    }


class Dispatcher:
    def __init__(
        self, config: Config, live: Live, clock: Callable[[], float], registry: CollectorRegistry
    ) -> None:
        self._config, self._live, self._clock = config, live, clock
        self.servers: dict[str, Server] = {}
        self.pools: dict[str, PoolQueue] = {}
        # By pool and model, then by address. Waiting requests share these, so a reload changes them in place.
        self._targets: dict[tuple[str, str], dict[str, Target]] = {}
        # Kept after a reload drops their server, since a stream may still be running on one.
        self._clients: dict[str, EngineClient] = {}
        self._watchers: list[asyncio.Task[None]] = []
        self._lay_out(config, engine_keys(config))
        self.history = ShareHistory(self._slot_seconds)
        self.metrics = QueueMetrics(registry)
        registry.register(SchedulingCollector(self.pools))

    async def start(self) -> None:
        for (pool, org), usage in (await run_query(decayed_usage, self._config.fairshare.half_life)).items():
            self.charge(pool, org, usage)
        # Before the first request, which would otherwise queue inside the engine.
        await asyncio.gather(*(server.count_slots() for server in self.servers.values()))

    async def run(self) -> None:
        self._watch_servers()
        await self.history.run()

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        for queue in self.pools.values():
            queue.stop_timer()
        for client in self._clients.values():
            await client.close()
        await self.history.flush()

    def reload(self, config: Config, keys: EngineKeys) -> None:
        """What runs goes on. What waits may use the new servers, and is refused if it has none left."""
        self._config = config
        self._lay_out(config, keys)
        self._watch_servers()

    def place(self, caller: Caller, request: Request) -> Place:
        model = request.model
        if not (targets := self._targets.get((model.pool, model.name))):
            raise unavailable("no_healthy_upstream", "This model has just been moved or withdrawn.")
        return Place(self.pools[model.pool], targets, caller, request, self.metrics)

    def charge(self, pool: str, org: str, usage: float) -> None:
        if queue := self.pools.get(pool):
            queue.charge(org, usage)

    def _lay_out(self, config: Config, keys: EngineKeys) -> None:
        self.servers = {base_url: self._server(base_url, config) for base_url in config.servers}
        for targets in self._targets.values():
            targets.clear()
        for model in config.models.values():
            self._targets.setdefault((model.pool, model.name), {}).update(self._targets_of(model, keys))
        self._targets = {where: targets for where, targets in self._targets.items() if targets}
        for name in self.pools.keys() - config.pools.keys():
            self.pools.pop(name).withdraw()
        for pool in config.pools.values():
            servers = [server for server in self.servers.values() if server.pool == pool.name]
            if pool.name in self.pools:
                self.pools[pool.name].configure(pool, servers, config)
            else:
                self.pools[pool.name] = self._new_queue(pool, servers, config)

    def _new_queue(self, pool: Pool, servers: list[Server], config: Config) -> PoolQueue:
        if isinstance(self._live, SharedLive):
            return SharedQueue(pool, servers, config, self._clock, self._live)
        return PoolQueue(pool, servers, config, self._clock)

    def _server(self, base_url: str, config: Config) -> Server:
        if base_url not in self._clients:
            self._clients[base_url] = EngineClient(base_url, config.limits)
        self._clients[base_url].set_limits(config.limits)
        fresh, known = Server(self._clients[base_url], config, self._clock), self.servers.get(base_url)
        if known is None or known.pool != fresh.pool:
            return fresh
        known.configure(config)
        return known

    def _targets_of(self, model: Model, keys: EngineKeys) -> Iterator[tuple[str, Target]]:
        for upstream in model.upstreams.values():
            server = self.servers[upstream.base_url]
            target = Target(upstream.name, server.client, keys[model.name, upstream.name])
            if server.tells_its_slots:
                server.asks_through = target
            yield server.base_url, target

    def _watch_servers(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        self._watchers = [asyncio.create_task(server.watch()) for server in self.servers.values()]

    def _slot_seconds(self) -> Iterator[tuple[str, str, Sequence[float]]]:
        for pool, queue in self.pools.items():
            for org, seconds in queue.drain_slot_seconds().items():
                yield pool, org, [getattr(seconds, name) for name in SLOT_SECONDS]
