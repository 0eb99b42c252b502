"""The blocks for organisations, teams, pools and models, and for fair share and health checks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property

from llmflow.core.config import values
from llmflow.core.config.problems import Problem
from llmflow.core.config.schema.identity import ProviderBlocks, domain
from llmflow.core.config.secret_references import SecretReference, secret
from llmflow.core.config.sections import Section, attribute, block, label, labelled_blocks, optional_block
from llmflow.core.config.values import Network

MAX_SLOTS = 1 << 20
MAX_TOKENS = 1 << 30
# GPU-hours per million tokens, where the file states no price.
DEFAULT_PRICE = Decimal(1)
# And per minute of audio.
DEFAULT_AUDIO_PRICE = Decimal("0.001")
MODEL_KINDS = ("chat", "embedding", "rerank", "transcription")


@dataclass(frozen=True, kw_only=True)
class Team(Section):
    name: str = label()
    weight: float = attribute(values.positive(1_000_000), 1.0)
    renamed_from: str | None = attribute(values.name, None)
    moved_from: str | None = attribute(values.name, None)


@dataclass(frozen=True, kw_only=True)
class Org(ProviderBlocks):
    name: str = label()
    share: Decimal = attribute(values.exact(0, 1))
    renamed_from: str | None = attribute(values.name, None)
    teams: Mapping[str, Team] = labelled_blocks("team", Team)
    domains: tuple[str, ...] = attribute(values.list_of(domain), [])


@dataclass(frozen=True, kw_only=True)
class Pool(Section):
    name: str = label()
    # Without it, the capacity follows the servers.
    capacity: int | None = attribute(values.whole(1, MAX_SLOTS), None)
    overcommit: float | None = attribute(values.number(1, 100), None)
    headroom: int = attribute(values.whole(0, MAX_SLOTS), 0)
    queue_size: int = attribute(values.whole(0, MAX_SLOTS), 4096)
    queue_bytes: int = attribute(values.whole(1), 256 << 20)
    queue_timeout: float = attribute(values.duration, "2m")
    batch_queue_timeout: float = attribute(values.duration, "8m")
    reclaim_after: float = attribute(values.duration, "2s")
    reclaim_streams: bool = attribute(values.boolean, False)
    pause_streams: bool = attribute(values.boolean, True)
    max_pause: float = attribute(values.duration, "30s")
    reclaimable_slots: int = attribute(values.whole(0, MAX_SLOTS), 0)
    renamed_from: str | None = attribute(values.name, None)

    def check(self) -> Iterator[Problem]:
        if self.capacity and self.headroom >= self.capacity:
            yield self.source.problem("headroom", "headroom must be less than capacity")
        elif self.capacity and self.headroom + self.reclaimable_slots > self.capacity:
            message = "reclaimable_slots and headroom together must not be more than capacity"
            yield self.source.problem("reclaimable_slots", message)


@dataclass(frozen=True, kw_only=True)
class Cost(Section):
    """GPU-hours per million tokens, and per minute of audio."""

    stated_input: Decimal | None = attribute(values.exact(0, 10_000), None, name="input_per_mtok")
    stated_output: Decimal | None = attribute(values.exact(0, 10_000), None, name="output_per_mtok")
    stated_cached: Decimal | None = attribute(values.exact(0, 10_000), None, name="cached_per_mtok")
    stated_audio: Decimal | None = attribute(values.exact(0, 10), None, name="audio_per_minute")
    batch_factor: Decimal = attribute(values.exact(0, 100), Decimal(1))

    @cached_property
    def input_per_mtok(self) -> Decimal:
        return DEFAULT_PRICE if self.stated_input is None else self.stated_input

    @cached_property
    def output_per_mtok(self) -> Decimal:
        return DEFAULT_PRICE if self.stated_output is None else self.stated_output

    @cached_property
    def cached_per_mtok(self) -> Decimal:
        if self.stated_cached is None:
            return DEFAULT_PRICE if self.stated_input is None else Decimal(0)
        return self.stated_cached

    @cached_property
    def audio_per_minute(self) -> Decimal:
        if self.stated_audio is None:
            return Decimal(0) if self.is_free else DEFAULT_AUDIO_PRICE
        return self.stated_audio

    @cached_property
    def is_free(self) -> bool:
        return not (self.input_per_mtok or self.output_per_mtok or self.cached_per_mtok or self.stated_audio)


@dataclass(frozen=True, kw_only=True)
class Upstream(Section):
    name: str = label()
    base_url: str = attribute(values.engine_url)
    key_file: SecretReference | None = attribute(secret, None)
    max_active: int | None = attribute(values.whole(1, MAX_SLOTS), None)
    drain: bool = attribute(values.boolean, False)


@dataclass(frozen=True, kw_only=True)
class Join(Section):
    """Lets servers add themselves to a model."""

    token_file: SecretReference = attribute(secret)
    networks: tuple[Network, ...] = attribute(values.list_of(values.network))
    max_servers: int = attribute(values.whole(1, 1024), 64)
    drain_before: float = attribute(values.duration, "1m")

    def check(self) -> Iterator[Problem]:
        if self.networks == ():
            yield self.source.problem("networks", "networks must list those of the servers that may join")


@dataclass(frozen=True, kw_only=True)
class Model(Section):
    name: str = label(values.model_name)
    upstream_model: str | None = attribute(values.text, None)
    pool: str = attribute(values.name, None)
    service_class: str = attribute(values.one_of("interactive", "batch"), "interactive", name="class")
    engine: str | None = attribute(values.one_of("vllm", "llamacpp", "whispercpp"), None)
    key_file: SecretReference | None = attribute(secret, None)
    kind: str | None = attribute(values.one_of(*MODEL_KINDS), None)
    aliases: tuple[str, ...] = attribute(values.list_of(values.model_name), [])
    fallbacks: tuple[str, ...] = attribute(values.list_of(values.model_name), [])
    retires_at: datetime | None = attribute(values.time, None)
    context_length: int | None = attribute(values.whole(1, MAX_TOKENS), None)
    max_output_tokens: int | None = attribute(values.whole(1, MAX_TOKENS), None)
    max_logprobs: int = attribute(values.whole(0, MAX_TOKENS), 20)
    media_hosts: tuple[str, ...] = attribute(values.list_of(values.host_name), [])
    shared_cache: bool = attribute(values.boolean, False)
    own_token_ids: bool = attribute(values.boolean, False)
    cost: Cost = block(Cost)
    upstreams: Mapping[str, Upstream] = labelled_blocks("upstream", Upstream)
    join: Join | None = optional_block(Join)

    def __post_init__(self) -> None:
        object.__setattr__(self, "pool", self.pool or self.name)

    @property
    def served_name(self) -> str:
        """What the engine calls this model."""
        return self.upstream_model or self.name

    @property
    def is_retired(self) -> bool:
        return self.retires_at is not None and self.retires_at <= datetime.now(UTC)

    def check(self) -> Iterator[Problem]:
        if not (self.upstreams or self.join or self.is_retired):
            message = f'model "{self.name}" needs at least one upstream block, or a join block'
            yield self.source.problem("", message)
        if self.fallbacks and self.kind == "embedding":
            message = "another model's embeddings cannot be compared with this one's; remove fallbacks"
            yield self.source.problem("fallbacks", message)


@dataclass(frozen=True, kw_only=True)
class Removed(Section):
    """Names that left the file on purpose, and not by a rename."""

    orgs: tuple[str, ...] = attribute(values.list_of(values.name), [])
    teams: tuple[str, ...] = attribute(values.list_of(values.name), [])
    pools: tuple[str, ...] = attribute(values.list_of(values.name), [])
    models: tuple[str, ...] = attribute(values.list_of(values.model_name), [])


@dataclass(frozen=True, kw_only=True)
class FairShare(Section):
    half_life: float = attribute(values.duration, "168h")


@dataclass(frozen=True, kw_only=True)
class Health(Section):
    interval: float = attribute(values.duration, "5s")
    timeout: float = attribute(values.duration, "2s")
    cooldown: float = attribute(values.duration, "30s")
    stall_timeout: float = attribute(values.duration, "60s")
    path: str = attribute(values.url_path, "/health")
    failure_threshold: int = attribute(values.whole(1, 1000), 3)
