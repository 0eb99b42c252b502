"""Which models, pools and servers exist now. The rest of the gateway asks here, and not the file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from types import MappingProxyType
from typing import Self

from llmflow.core.config import Config
from llmflow.core.config.schema import Model, Pool, Upstream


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
    def of(cls, config: Config) -> Self:
        servers = {}
        for url, uses in config.servers.items():
            model = uses[0][0]
            drain = DrainCause.FILE if any(upstream.drain for _, upstream in uses) else None
            engine = next((model.engine for model, _ in uses if model.engine), None)
            servers[url] = ServerEntry(url, model.pool, engine, config.max_active(url), drain, (*uses,))
        return cls(config.models, config.model_names, config.pools, MappingProxyType(servers))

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
