"""A request once it has been checked and rewritten. What depends on the server is left to each attempt."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from llmflow.core.config.schema import Model
from proxy.engines.kinds import VLLM, Engine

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
    wants_running_counts: tuple[str, ...] = ()


@dataclass(slots=True, kw_only=True)
class PreparedRequest:
    model: Model
    asked_model: str
    work: Work
    batch: bool
    # The JSON for any server. `proxy.endpoints.rewriting.adapt` fits it to one.
    body: bytes
    text_bytes: int
    media_items: int
    # The salt of the caller's cache scope. None if everyone may share the cache.
    salt: str | None = None
    # Set for each attempt: the server's engine, and whether a Messages request goes to it as a chat.
    engine: Engine = VLLM
    as_chat: bool = False

    @property
    def prompt_estimate(self) -> int:
        return self.text_bytes // BYTES_PER_TOKEN + self.media_items * TOKENS_PER_MEDIA

    @property
    def expected_tokens(self) -> int:
        return self.prompt_estimate + self.work.sequences * (self.work.max_tokens or 0)
