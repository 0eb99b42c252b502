"""The blocks that say what clients may send, and from which networks."""

from dataclasses import dataclass
from functools import cached_property

from llmflow.core.config import values
from llmflow.core.config.sections import Section, attribute, block
from llmflow.core.config.values import Network

# Room for 128 sequences of 256,000 tokens each.
MAX_STREAM_BYTES = 16 << 30
DECODED_BYTES_PER_SECOND = 32_000


@dataclass(frozen=True, kw_only=True)
class Limits(Section):
    max_body_bytes: int = attribute(values.whole(1, 1 << 30), 8 << 20)
    max_audio_bytes: int = attribute(values.whole(1, 1 << 30), 25 << 20)
    max_audio_duration: float = attribute(values.duration, "10m")
    max_header_bytes: int = attribute(values.whole(256, 1 << 24), 64 << 10)
    max_response_bytes: int = attribute(values.whole(1), 64 << 20)
    max_memory_bytes: int = attribute(values.whole(1), 320 << 20)
    max_connections: int = attribute(values.whole(1), 6000)
    max_sequences: int = attribute(values.whole(1, 1 << 20), 128)
    read_header_timeout: float = attribute(values.duration, "10s")
    read_timeout: float = attribute(values.duration, "60s")
    idle_timeout: float = attribute(values.duration, "120s")
    write_timeout: float = attribute(values.duration, "60s")
    upstream_connect_timeout: float = attribute(values.duration, "5s")
    upstream_header_timeout: float = attribute(values.duration, "10m")
    upstream_idle_timeout: float = attribute(values.duration, "10m")
    max_request_duration: float | None = attribute(values.duration, None)
    heartbeat: float = attribute(values.duration, "15s")
    heartbeat_in_queue: bool = attribute(values.boolean, False)

    @cached_property
    def largest_request_bytes(self) -> int:
        """Audio counts only where the file sets its limits, so that a gateway without any may stay small."""
        if self.source.attributes.keys().isdisjoint({"max_audio_bytes", "max_audio_duration"}):
            return self.max_body_bytes
        decoded = round(self.max_audio_duration * DECODED_BYTES_PER_SECOND)
        return max(self.max_body_bytes, self.max_audio_bytes, decoded)

    @cached_property
    def max_stream_bytes(self) -> int:
        """A stream is not kept in memory, and each token comes wrapped in some hundreds of bytes."""
        is_stated = "max_response_bytes" in self.source.attributes
        return self.max_response_bytes if is_stated else MAX_STREAM_BYTES


@dataclass(frozen=True, kw_only=True)
class PublicRoute(Section):
    allow: tuple[Network, ...] = attribute(values.list_of(values.network), ["0.0.0.0/0", "::/0"])


@dataclass(frozen=True, kw_only=True)
class LocalRoute(Section):
    allow: tuple[Network, ...] = attribute(values.list_of(values.network), ["127.0.0.0/8", "::1"])


@dataclass(frozen=True, kw_only=True)
class Routes(Section):
    inference: PublicRoute = block(PublicRoute)
    admin: PublicRoute = block(PublicRoute)
    metrics: LocalRoute = block(LocalRoute)
    healthz: LocalRoute = block(LocalRoute)


@dataclass(frozen=True, kw_only=True)
class Tags(Section):
    header: str | None = attribute(values.header_name, None)
    allowed: tuple[str, ...] = attribute(values.list_of(values.name), [])


@dataclass(frozen=True, kw_only=True)
class Cors(Section):
    origins: tuple[str, ...] = attribute(values.list_of(values.origin), [])
