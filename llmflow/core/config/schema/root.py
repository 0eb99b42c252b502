"""The top level of the file, and the rules that span its blocks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path

from llmflow.core.config import values
from llmflow.core.config.problems import Problem, suggestion
from llmflow.core.config.schema.batches import Batches
from llmflow.core.config.schema.billing import Billing
from llmflow.core.config.schema.cluster import FairShare, Health, Model, Org, Pool, Removed, Team, Upstream
from llmflow.core.config.schema.dependencies import Alerts, KeyRotation, Redis, Store, Vault
from llmflow.core.config.schema.identity import Jwt, ProviderBlocks, Scim, Sso, ascii_domain
from llmflow.core.config.schema.provider_checks import provider_problems
from llmflow.core.config.schema.serving import Cors, Limits, Routes, Tags
from llmflow.core.config.secret_references import SecretReference, secret
from llmflow.core.config.sections import attribute, block, labelled_blocks, optional_block
from llmflow.core.config.values import Address, Network

# Lets shares such as 2/3 + 1/6 + 1/6, which round up in the last digit, pass as 1.
SHARE_TOLERANCE = Decimal("1e-20")


def _refusal_status(value: object) -> int:
    if value not in (402, 429):
        raise ValueError("must be 429 or 402")
    return values.whole(0)(value)


@dataclass(frozen=True, kw_only=True)
class Config(ProviderBlocks):
    path: Path = Path("gateway.hcl")

    listen: Address = attribute(values.address, "127.0.0.1:8080")
    public_url: str | None = attribute(values.base_url, None)
    data_dir: Path = attribute(values.path, "data")
    workers: int = attribute(values.whole(1, 256), 1)
    retries: int = attribute(values.whole(0, 10), 2)
    budget_refresh: float = attribute(values.duration, "10s")
    spent_budget_status: int = attribute(_refusal_status, 429)
    key_cache_ttl: float = attribute(values.duration, "30s")
    shutdown_grace: float = attribute(values.duration, "30s")
    auth_failures_per_minute: int = attribute(values.whole(0), 60)
    expose_overhead_header: bool = attribute(values.boolean, False)
    log_format: str = attribute(values.one_of("text", "json"), "text")
    cache_isolation: str = attribute(values.one_of("person", "key", "team", "org", "none"), "person")
    trusted_proxies: tuple[Network, ...] = attribute(values.list_of(values.network), [])

    master_key_file: SecretReference | None = attribute(secret, None)
    cache_salt_key_file: SecretReference | None = attribute(secret, None)
    metrics_token_file: SecretReference | None = attribute(secret, None)
    secret_key_file: SecretReference | None = attribute(secret, None)

    orgs: Mapping[str, Org] = labelled_blocks("org", Org)
    pools: Mapping[str, Pool] = labelled_blocks("pool", Pool)
    models: Mapping[str, Model] = labelled_blocks("model", Model)
    removed: Removed = block(Removed)

    store: Store = block(Store)
    fairshare: FairShare = block(FairShare)
    limits: Limits = block(Limits)
    health: Health = block(Health)
    routes: Routes = block(Routes)
    tags: Tags = block(Tags)
    cors: Cors = block(Cors)
    alerts: Alerts = block(Alerts)
    billing: Billing = block(Billing)
    batches: Batches = block(Batches)

    redis: Redis | None = optional_block(Redis)
    vault: Vault | None = optional_block(Vault)
    key_rotation: KeyRotation | None = optional_block(KeyRotation)

    @cached_property
    def providers(self) -> Mapping[str, ProviderBlocks]:
        """By the name of their organisation, which is empty for the top level, as in the next three."""
        return {"": self, **self.orgs}

    @cached_property
    def sso_blocks(self) -> Mapping[str, Sso]:
        return {org: blocks.sso for org, blocks in self.providers.items() if blocks.sso}

    @cached_property
    def jwt_blocks(self) -> Mapping[str, Jwt]:
        return {org: blocks.jwt for org, blocks in self.providers.items() if blocks.jwt}

    @cached_property
    def scim_blocks(self) -> Mapping[str, Scim]:
        return {org: blocks.scim for org, blocks in self.providers.items() if blocks.scim}

    def org_of_address(self, address: str) -> str | None:
        """The organisation whose `domains` cover the address. The longest domain that does so decides."""
        host = "." + ascii_domain(address.rpartition("@")[2]) if "@" in address else ""
        owners = {domain: org.name for org in self.orgs.values() for domain in org.domains}
        covering = [domain for domain in owners if host.endswith(f".{domain}")]
        return owners[max(covering, key=len)] if covering else None

    @cached_property
    def teams(self) -> Mapping[str, Team]:
        return {name: team for org in self.orgs.values() for name, team in org.teams.items()}

    @cached_property
    def model_names(self) -> Mapping[str, str]:
        """Each model's name, under that name and under its aliases."""
        return {name: model.name for model in self.models.values() for name in (model.name, *model.aliases)}

    @cached_property
    def servers(self) -> Mapping[str, list[tuple[Model, Upstream]]]:
        """Upstreams by `base_url`: those that share one are the same server."""
        servers: dict[str, list[tuple[Model, Upstream]]] = {}
        for model in self.models.values():
            for upstream in model.upstreams.values():
                if upstream.base_url:
                    servers.setdefault(upstream.base_url, []).append((model, upstream))
        return servers

    def max_active(self, base_url: str) -> int | None:
        return next(
            (upstream.max_active for _, upstream in self.servers[base_url] if upstream.max_active), None
        )

    def check(self) -> Iterator[Problem]:
        yield from self._check_orgs()
        yield from self._check_old_names()
        yield from self._check_models()
        yield from self._check_fallbacks()
        yield from self._check_servers()
        yield from self._check_prerequisites()
        yield from provider_problems(self.orgs, self.sso_blocks, self.jwt_blocks)

    def _check_orgs(self) -> Iterator[Problem]:
        total = Decimal(0)
        homes: dict[str, str] = {}
        for org in self.orgs.values():
            total += org.share or 0
            if org.share and total > 1 + SHARE_TOLERANCE:
                yield org.source.problem("share", f"with this share the sum is {total:.6g}, which is above 1")
            for team in org.teams.values():
                if (home := homes.setdefault(team.name, org.name)) != org.name:
                    message = f'team "{team.name}" is already in org "{home}"; team names are global'
                    yield team.source.problem("", message)

    def _check_old_names(self) -> Iterator[Problem]:
        kinds: dict[str, Mapping[str, Org | Team | Pool]] = {
            "org": self.orgs,
            "team": self.teams,
            "pool": self.pools,
        }
        for kind, blocks in kinds.items():
            taken = set(blocks)
            for renamed in blocks.values():
                if (old := renamed.renamed_from) in taken:
                    message = f'{kind} "{old}" is still in this file, as a name or in another renamed_from'
                    yield renamed.source.problem("renamed_from", message)
                taken.add(old or renamed.name)
            yield from self._check_removed(kind, taken)
        yield from self._check_removed("model", set(self.model_names))

    def _check_removed(self, kind: str, in_use: set[str]) -> Iterator[Problem]:
        for name in in_use.intersection(getattr(self.removed, f"{kind}s")):
            yield self.removed.source.problem(f"{kind}s", f'{kind} "{name}" is still in this file')

    def _check_models(self) -> Iterator[Problem]:
        taken = set(self.models)
        for model in self.models.values():
            if model.pool not in self.pools and "pool" not in model.source.attributes:
                message = f'model "{model.name}" needs "pool", since no pool has its name'
                yield model.source.problem("pool", message)
            elif model.pool not in self.pools:
                yield model.source.problem(
                    "pool", f'unknown pool "{model.pool}"{suggestion(model.pool, self.pools)}'
                )
            elif model.join and self.pools[model.pool].capacity:
                message = f'servers join model "{model.name}", so capacity follows them; remove this line'
                yield self.pools[model.pool].source.problem("capacity", message)
            for alias in model.aliases:
                if alias in taken:
                    yield model.source.problem("aliases", f'"{alias}" already names a model')
                taken.add(alias)

    def _check_fallbacks(self) -> Iterator[Problem]:
        for model in self.models.values():
            for name in model.fallbacks:
                if not (other := self.models.get(self.model_names.get(name, ""))):
                    message = f'unknown model "{name}"{suggestion(name, self.model_names)}'
                    yield model.source.problem("fallbacks", message)
                elif other is model:
                    yield model.source.problem("fallbacks", f'"{name}" is this model itself')
                elif model.kind and other.kind not in (None, model.kind):
                    message = f'the kind of "{name}" is {other.kind}, and not {model.kind}'
                    yield model.source.problem("fallbacks", message)
                elif other.shared_cache and not model.shared_cache and self.cache_isolation != "none":
                    message = f'"{name}" has shared_cache, so others could guess the prompts sent to this one'
                    yield model.source.problem("fallbacks", message)

    def _check_servers(self) -> Iterator[Problem]:
        for base_url, uses in self.servers.items():
            first_model, first = uses[0]
            same = f'this is the same server as upstream "{first.name}" of "{first_model.name}"'
            for model, upstream in uses[1:]:
                engines = {model.engine, first_model.engine} - {None}
                if model.pool != first_model.pool or len(engines) > 1:
                    yield upstream.source.problem("base_url", f"{same}, so needs the same pool and engine")
                if model.shared_cache != first_model.shared_cache:
                    yield upstream.source.problem("base_url", f"{same}, so needs the same shared_cache")
                if upstream.max_active not in (None, self.max_active(base_url)):
                    yield upstream.source.problem("max_active", f"{same}, so needs the same max_active")

    def _check_prerequisites(self) -> Iterator[Problem]:
        if self.cache_isolation != "none" and "cache_salt_key_file" not in self.source.attributes:
            message = 'cache_salt_key_file is required, unless cache_isolation = "none"'
            yield self.source.problem("cache_isolation", message)
        if self.workers > 1 and not (self.redis and self.store.kind == "postgres"):
            yield self.source.problem("workers", "several workers need a redis block and a postgres store")
        if self.key_rotation and not self.vault:
            yield self.key_rotation.source.problem("", "key_rotation needs a vault block")
