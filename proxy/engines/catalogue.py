"""Which models, pools and servers exist now. The rest of the gateway asks here, and not the file."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import StrEnum
from types import MappingProxyType
from typing import Self

from django.utils import timezone

from llmflow.core.config import Config
from llmflow.core.config.schema import Model, Pool, Upstream
from llmflow.core.config.values import Network
from proxy.engines.addresses import Location, as_address, may_connect


class DrainCause(StrEnum):
    """Who has said that a server is to get no work. Of several, the first counts."""

    SERVER = "server"
    ENDS_AT = "ends_at"
    FILE = "file"
    ADMIN = "admin"


@dataclass(frozen=True)
class Joined:
    """What a server has said of itself. A renewal that says the same again changes none of it."""

    name: str
    model: str
    base_url: str
    max_active: int | None
    # In seconds.
    lease: float
    ends_at: datetime | None
    drain: bool


@dataclass(frozen=True)
class ServerEntry:
    base_url: str
    pool: str
    # As the file names it, if it does. What the server itself says comes first.
    engine: str | None
    max_active: int | None
    drain_cause: DrainCause | None
    # Each model that it serves, with that model's upstream for it.
    uses: tuple[tuple[Model, Upstream], ...]
    # None for a server that the file declares.
    joined: Joined | None = None
    # Where a joined server must be, at every connection.
    networks: tuple[Network, ...] | None = None
    # When it is to be drained for its `ends_at`, while that is still to come.
    drains_at: datetime | None = None
    # Whether a gateway admin has drained it, also if `drain_cause` is another.
    is_drained_by_admin: bool = False

    @property
    def drain(self) -> bool:
        return self.drain_cause is not None

    @property
    def name(self) -> str:
        """For people only, since a reload may change it. An upstream's name is unique only in its model."""
        model, upstream = self.uses[0]
        return f"{model.name}/{upstream.name}"


@dataclass(frozen=True)
class Catalogue:
    """A snapshot. It never changes, so any thread may read it; the gateway replaces it whole."""

    models: Mapping[str, Model]
    # Each model's name, under that name and under its aliases.
    model_names: Mapping[str, str]
    pools: Mapping[str, Pool]
    # By base URL.
    servers: Mapping[str, ServerEntry]
    # By model, the kinds that its servers have been found to serve.
    found_kinds: Mapping[str, tuple[str, ...]] = field(default_factory=dict, kw_only=True)

    @classmethod
    def of(cls, config: Config, joined: Iterable[Joined] = (), drained: Collection[str] = ()) -> Self:
        """`drained` has the addresses that an admin has drained."""
        servers = {url: _declared(url, config) for url in config.servers}
        upstreams = {name: dict(model.upstreams) for name, model in config.models.items()}
        for server in joined:
            if entry := _joined(server, config):
                servers[server.base_url], (model, upstream) = entry, entry.uses[0]
                upstreams[model.name][server.name] = upstream
        for url in servers.keys() & drained:
            cause = servers[url].drain_cause or DrainCause.ADMIN
            servers[url] = replace(servers[url], drain_cause=cause, is_drained_by_admin=True)
        models = {
            name: replace(model, upstreams=MappingProxyType(upstreams[name])) if model.join else model
            for name, model in config.models.items()
        }
        return cls(MappingProxyType(models), config.model_names, config.pools, MappingProxyType(servers))

    def with_contexts(self, contexts: Mapping[str, int]) -> Self:
        """Gives each model that has no `context_length` the one that its servers report."""
        models = {
            name: replace(model, context_length=model.context_length or contexts.get(name))
            for name, model in self.models.items()
        }
        return replace(self, models=MappingProxyType(models))

    def with_kinds(self, kinds: Mapping[str, tuple[str, ...]]) -> Self:
        return replace(self, found_kinds=MappingProxyType(kinds))

    def kinds_of(self, model: Model) -> tuple[str, ...]:
        """What it may be called for, its own kind first. With none, any endpoint may be tried."""
        found = self.found_kinds.get(model.name, ())
        if not model.kind:
            return found or (("transcription",) if model.engine == "whispercpp" else ())
        # vLLM reranks with an embedding model.
        may_rerank = model.kind == "embedding" and (not found or "rerank" in found)
        return (model.kind, "rerank") if may_rerank else (model.kind,)

    def fallbacks_of(self, model: Model) -> list[Model]:
        """Those that have not retired."""
        return [other for other in map(self.model, model.fallbacks) if other and not other.is_retired]

    def model(self, name_or_alias: str) -> Model | None:
        return self.models.get(self.model_names.get(name_or_alias, ""))

    def servers_in(self, pool: str) -> list[ServerEntry]:
        return [server for server in self.servers.values() if server.pool == pool]


def _declared(url: str, config: Config) -> ServerEntry:
    uses = config.servers[url]
    drain = DrainCause.FILE if any(upstream.drain for _, upstream in uses) else None
    engine = next((model.engine for model, _ in uses if model.engine), None)
    return ServerEntry(url, uses[0][0].pool, engine, config.max_active(url), drain, (*uses,))


def _joined(server: Joined, config: Config) -> ServerEntry | None:
    """None if the file, as it is now, would not let it join."""
    url, model = server.base_url, config.models.get(config.model_names.get(server.model, ""))
    if not (model and model.join) or url in config.servers or server.name in model.upstreams:
        return None
    if (address := as_address(Location.of(url).host)) and not may_connect(address, model.join.networks):
        return None
    drains_at = server.ends_at and server.ends_at - timedelta(seconds=model.join.drain_before)
    is_ending = drains_at is not None and drains_at <= timezone.now()
    return ServerEntry(
        base_url=url,
        pool=model.pool,
        engine=model.engine,
        max_active=server.max_active,
        drain_cause=DrainCause.SERVER if server.drain else DrainCause.ENDS_AT if is_ending else None,
        uses=((model, Upstream(name=server.name, base_url=url, max_active=server.max_active)),),
        joined=server,
        networks=model.join.networks,
        drains_at=None if is_ending else drains_at,
    )
