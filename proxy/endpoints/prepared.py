"""A request once it has been checked and rewritten. What depends on the server is left to each attempt."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from budgets.money import audio_as_tokens
from llmflow.core.config.schema import Model
from proxy.engines.kinds import VLLM, Engine
from proxy.errors import ApiError

Body: TypeAlias = dict[str, Any]

BYTES_PER_TOKEN = 4
# An image or a clip costs tokens by its content, not by the length of its encoding.
TOKENS_PER_MEDIA = 1500
# What a chat template may add to each prompt.
TEMPLATE_TOKENS = 128
# Stands in for the context of a model whose servers have not told it.
ASSUMED_CONTEXT = 131_072
# The fields of an upload that hold the client's own words.
AUDIO_TEXTS = ("prompt", "hotwords")


def context_of(model: Model) -> int:
    return model.context_length or ASSUMED_CONTEXT


class UnknownModel(ApiError):
    def __init__(self, name: str) -> None:
        self.name = name[:200]
        message = f"The model {self.name!r} does not exist. GET /v1/models lists those that you may use."
        super().__init__(404, "model_not_found", message, param="model", quotes_request=True)


@dataclass(slots=True, kw_only=True)
class Work:
    """What a request asks of the engine."""

    # Each sequence takes one slot.
    sequences: int = 1
    prompts: int = 1
    # How many answers the client gets to each prompt. An older vLLM may generate more, to choose from.
    choices: int = 1
    # The fields that go into more than one prompt, each with the number of further times.
    repeats: tuple[tuple[str, int], ...] = ()
    # Whether a prompt may be as long as the context, however short the request.
    may_fill_context: bool = False
    generates: bool = False
    # It uses only the tokenizer, so no tokens are limited, held or billed.
    free: bool = False
    # For each sequence; None when neither the client nor the model sets one.
    max_tokens: int | None = None
    # The field that holds `max_tokens`, if the client stated none and the gateway added the model's.
    added_limit: str = ""
    # Whether it has a form that `proxy.endpoints.rewriting.llamacpp` has to rewrite or refuse.
    is_beyond_llamacpp: bool = False
    # Whether the client has a way to keep its stream silent while the engine generates.
    may_hide_output: bool = False
    # Whether that way works on any text, so that no event need show how far the answer has come.
    may_hide_all_output: bool = False
    stream: bool = False
    # Whether it is plain for the client, but goes to the engine as a stream.
    is_gathered: bool = False
    # The engines on which its fields allow its answer to stop and go on later.
    resumes_on: tuple[Engine, ...] = ()
    # Not every server that resumes other requests resumes one that declares tools.
    has_tools: bool = False
    # Whether its fields let it reuse, and mark, an engine slot of llama.cpp.
    may_reuse_slot: bool = False
    # What the client itself asked to see of the counts that the gateway always asks for.
    wants_usage: bool = False
    wants_running_counts: tuple[str, ...] = ()

    @property
    def engine_streams(self) -> bool:
        return self.stream or self.is_gathered


@dataclass(slots=True, kw_only=True)
class PreparedRequest:
    model: Model
    asked_model: str
    work: Work
    batch: bool
    # Whether it comes from a batch's file. Other requests can be in the batch class too.
    is_line: bool = False
    # The JSON for any server. `proxy.endpoints.rewriting.adapt` fits it to one.
    body: bytes
    # As the client sent it. It is kept only if it may have to be prepared again, for a fallback.
    client_body: bytes = field(default=b"", repr=False)
    # For a fallback, the models that could not serve it. The client asked for the first.
    tried_models: tuple[str, ...] = ()
    # Audio, as the decoder wrote it, and its length.
    samples: bytes = field(default=b"", repr=False)
    audio_ms: int = 0
    # Of what the latest attempt sends.
    content_type: str = "application/json"
    # These two count a repeated field each time.
    text_bytes: int
    media_items: int
    # Tools and their arguments. A template writes them anew, with spaces that the client left out.
    json_bytes: int = 0
    # The salt of the caller's cache scope. None if everyone may share the cache.
    salt: str | None = None
    # See `proxy.endpoints.rewriting.conversations`. Empty where there is no server or slot to choose.
    conversation: tuple[str, ...] = ()
    # Set for each attempt: the server's engine, and whether a Messages request goes to it as a chat.
    engine: Engine = VLLM
    as_chat: bool = False
    # The start of the answer that the client wrote, if that engine repeats it.
    echoed: str = ""
    # By server, the output tokens that were left where the added limit did not fit; None if it did not say.
    room_on: Mapping[str, int | None] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.body) + len(self.client_body) + len(self.samples)

    @property
    def most_prompt_tokens(self) -> int:
        """The most that its text can be billed as. No token is shorter than a byte."""
        work, context = self.work, self.model.context_length
        most = self.text_bytes + self.json_bytes + self.media_items * TOKENS_PER_MEDIA
        most += work.prompts * (context_of(self.model) if work.may_fill_context else TEMPLATE_TOKENS)
        return min(most, work.prompts * context) if context else most

    @property
    def prompt_estimate(self) -> int:
        return self.text_bytes // BYTES_PER_TOKEN + self.media_items * TOKENS_PER_MEDIA

    @property
    def expected_tokens(self) -> int:
        if self.audio_ms:
            return audio_as_tokens(self.audio_ms)
        return self.prompt_estimate + self.work.sequences * (self.work.max_tokens or 0)
