import asyncio
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

from prometheus_client import CollectorRegistry

from accounts.callers import Caller
from accounts.database import run_query
from budgets.ledger.history import decayed_usage
from fairshare.pool import Holding, PoolShares
from llmflow.config import Config
from llmflow.config.schema import Model, Upstream
from llmflow.config.secrets import read_secret
from proxy.errors import unavailable
from proxy.request import Request
from proxy.scheduling.metrics import SchedulingCollector
from proxy.scheduling.servers import Server
from proxy.upstream.client import Target


@dataclass(frozen=True, slots=True)
class Grant:
    """Leave to run one attempt. Give it back to `Dispatcher.release`, once."""

    target: Target
    priority: int
    borrowed: bool
    server: Server
    pool: str
    holding: Holding
    tokens: int


class Dispatcher:
    def __init__(self, config: Config, clock: Callable[[], float], registry: CollectorRegistry) -> None:
        self._config, self.clock = config, clock
        shares = {org.name: org.share for org in config.orgs.values()}
        half_life = config.fairshare.half_life
        self.pools = {
            pool.name: PoolShares(shares, pool.capacity, half_life) for pool in config.pools.values()
        }
        self.servers = {base_url: Server(base_url, config) for base_url in config.servers}
        self.tokens_in_flight: Counter[tuple[str, str]] = Counter()
        self._routes = {
            model.name: [self._route(model, upstream) for upstream in model.upstreams.values()]
            for model in config.models.values()
        }
        registry.register(SchedulingCollector(self))

    def _route(self, model: Model, upstream: Upstream) -> tuple[Server, Target]:
        server, key_file = self.servers[upstream.base_url], upstream.key_file or model.key_file
        return server, Target(
            upstream.name, server.client, read_secret(key_file, self._config) if key_file else None
        )

    async def start(self) -> None:
        for (pool, org), usage in (await run_query(decayed_usage, self._config.fairshare.half_life)).items():
            if pool in self.pools:
                self.pools[pool].usage.charge(org, usage, self.clock())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as watchers:
            for server in self.servers.values():
                watchers.create_task(server.watch(self._config.health))

    async def close(self) -> None:
        for server in self.servers.values():
            await server.client.close()

    async def acquire(self, caller: Caller, request: Request, avoid: Collection[str]) -> Grant:
        """Picks the healthy server with the least in flight, passing over those in `avoid` if it can."""
        if not (routes := self._usable(request)):
            raise unavailable("no_healthy_upstream", "No engine for this model is available.")
        server, target = min(routes, key=lambda route: (route[0].client.base_url in avoid, route[0].active))
        pool = request.model.pool
        holding = self.pools[pool].take(caller.org, request.work.sequences, request.batch, self.clock())
        server.active += holding.slots
        self.tokens_in_flight[pool, caller.org] += request.expected_tokens
        return Grant(
            target, holding.priority, holding.borrowed, server, pool, holding, request.expected_tokens
        )

    def release(self, grant: Grant) -> None:
        self.pools[grant.pool].release(grant.holding)
        grant.server.active -= grant.holding.slots
        self.tokens_in_flight[grant.pool, grant.holding.org] -= grant.tokens

    def charge(self, pool: str, org: str, usage: int) -> None:
        self.pools[pool].usage.charge(org, usage, self.clock())

    def has_other_server(self, request: Request, tried: Collection[str]) -> bool:
        return any(server.client.base_url not in tried for server, _ in self._usable(request))

    def _usable(self, request: Request) -> list[tuple[Server, Target]]:
        return [
            route for route in self._routes[request.model.name] if route[0].healthy and not route[0].draining
        ]
