"""A request once it has been checked and rewritten for its engine."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from llmflow.core.config.schema import Model
from proxy.engines.kinds import Engine

Body: TypeAlias = dict[str, Any]

BYTES_PER_TOKEN = 4
# An image or a clip costs tokens by its content, not by the length of its encoding.
TOKENS_PER_MEDIA = 1500


@dataclass(slots=True, kw_only=True)
class Work:
    """What a request asks of the engine."""

    # Each sequence takes one slot.
    sequences: int = 1
    prompts: int = 1
    generates: bool = False
    # It uses only the tokenizer, so no tokens are limited, held or billed.
    free: bool = False
    # For each sequence; None when neither the client nor the model sets one.
    max_tokens: int | None = None
    stream: bool = False
    # What the client itself asked to see of the counts that the gateway always asks for.
    wants_usage: bool = False
    wants_running_counts: bool = False


@dataclass(slots=True, kw_only=True)
class PreparedRequest:
    model: Model
    engine: Engine
    asked_model: str
    work: Work
    batch: bool
    # The JSON for the engine, complete but for the priority, which is chosen at dispatch.
    body: bytes
    text_bytes: int
    media_items: int
    # Whether the engine was told not to use its prompt cache, for want of a salt.
    cache_off: bool = False

    @property
    def prompt_estimate(self) -> int:
        return self.text_bytes // BYTES_PER_TOKEN + self.media_items * TOKENS_PER_MEDIA

    @property
    def expected_tokens(self) -> int:
        return self.prompt_estimate + self.work.sequences * (self.work.max_tokens or 0)

    def body_with(self, priority: int) -> bytes:
        return b"".join([b'{"priority":%d,' % priority, memoryview(self.body)[1:]])
