"""Embeddings, rerank and score: many inputs, one pass over each, and nothing generated."""

import math
from abc import abstractmethod

from llmflow.core.config.schema import Model
from proxy.endpoints import fields
from proxy.endpoints.base import Endpoint
from proxy.endpoints.meter import Meter
from proxy.endpoints.prepared import Body, Work
from proxy.errors import invalid

# An input is pooled in one pass, so it is far less work than a generation.
INPUTS_PER_SLOT = 32
# Besides a query, these go into each of a request's prompts.
_IN_EVERY_PROMPT = ("instruction", "chat_template_kwargs")

_FOREIGN_TOKENS = (
    "Token IDs from another model's tokenizer would be embedded as other words. Send text: in LangChain, set "
    'check_embedding_ctx_length=False. If they are this model\'s own IDs, add "own_token_ids": true.'
)


class Pooling(Endpoint):
    # An embedding model scores a pair by reading its halves apart, and each may be as long as the context.
    prompts_per_input = 2

    @abstractmethod
    def count_inputs(self, body: Body) -> int: ...

    def shared_fields(self, body: Body) -> tuple[str, ...]:
        """The fields whose one text is paired with each of the others."""
        return ()

    def normalise(self, body: Body, model: Model) -> Work:
        fields.no_stream(body)
        inputs = self.count_inputs(body)
        shared = (*self.shared_fields(body), *_IN_EVERY_PROMPT) if inputs > 1 else ()
        return Work(
            sequences=math.ceil(inputs / INPUTS_PER_SLOT),
            prompts=inputs * self.prompts_per_input,
            repeats=tuple((field, inputs - 1) for field in shared if field in body),
            may_fill_context=body.get("padding") == "max_length",
        )


class EmbeddingsMeter(Meter):
    def can_skim(self) -> bool:
        return True


class Embeddings(Pooling):
    name = "embeddings"
    path = "/v1/embeddings"
    kind = "embedding"
    # vLLM takes conversations in either.
    content_fields = ("input", "messages")
    # Given this, llama.cpp embeds it instead, and answers in a form that has no usage.
    removed_fields = ("content",)
    meter = EmbeddingsMeter
    prompts_per_input = 1

    def normalise(self, body: Body, model: Model) -> Work:
        work = super().normalise(body, model)
        are_own = fields.flag(body, "own_token_ids") or model.own_token_ids
        body.pop("own_token_ids", None)
        if not are_own and has_token_ids(body.get("input")):
            raise invalid("input", _FOREIGN_TOKENS)
        work.is_beyond_llamacpp = "messages" in body or _is_conversation(body["input"])
        return work

    def count_inputs(self, body: Body) -> int:
        # vLLM's binary formats carry no usage either.
        if body.get("encoding_format") not in (None, "float", "base64"):
            raise invalid("encoding_format", '"encoding_format" must be "float" or "base64".')
        if "messages" in body:
            return self._count_conversations(body)
        return 1 if _is_conversation(body.get("input")) else fields.count_inputs(body, "input")

    def _count_conversations(self, body: Body) -> int:
        if "input" in body:
            raise invalid("messages", 'Send either "input" or "messages".')
        if isinstance(batch := body["messages"], list) and set(map(type, batch)) == {list}:
            return len(batch)
        fields.messages(body)
        return 1


class Rerank(Pooling):
    name = "rerank"
    path = "/v1/rerank"
    kind = "rerank"
    can_fall_back = True
    # Cohere's clients call this one. It is the same to vLLM, and unknown to llama.cpp.
    aliases = ("/v2/rerank",)
    content_fields = ("query", "documents")
    # Given this, llama.cpp answers in a form that has no usage.
    removed_fields = ("texts",)

    def count_inputs(self, body: Body) -> int:
        if not isinstance(body.get("query"), str | dict):
            raise invalid("query", '"query" is required, as a string or an object.')
        return _count_texts(body, "documents")

    def shared_fields(self, body: Body) -> tuple[str, ...]:
        return ("query",)

    def normalise(self, body: Body, model: Model) -> Work:
        # To vLLM 0 means all, and to llama.cpp none. Below that, llama.cpp fails once the work is done.
        if fields.integer(body, "top_n", minimum=0) == 0:
            del body["top_n"]
        work = super().normalise(body, model)
        # llama.cpp fills in its template one name after another, so each of these becomes the document.
        work.may_fill_context |= "{document}" in str(body["query"])
        return work


class Score(Pooling):
    name = "score"
    path = "/v1/score"
    kind = "rerank"
    engines = ("vllm",)
    pairs = (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2"))
    content_fields = tuple(dict.fromkeys(field for pair in pairs for field in pair))

    def count_inputs(self, body: Body) -> int:
        # With a second pair in the body, the engine might score one that was not counted.
        given = tuple(field for field in self.content_fields if field in body)
        if given not in self.pairs:
            spellings = "; ".join(f'"{first}" and "{second}"' for first, second in self.pairs)
            raise invalid(None, f"Send exactly one of these pairs: {spellings}.")
        fewer, more = sorted(_count_texts(body, field) for field in given)
        if fewer not in (1, more):
            raise invalid(given[0], f'"{given[0]}" and "{given[1]}" must be equally many, or one and many.')
        return more

    def shared_fields(self, body: Body) -> tuple[str, ...]:
        return tuple(
            field for field in self.content_fields if field in body and _count_texts(body, field) == 1
        )


def _is_conversation(given: object) -> bool:
    return (
        isinstance(given, list)
        and bool(given)
        and all(type(item) is dict and "role" in item for item in given)
    )


def has_token_ids(given: object) -> bool:
    inputs = given if isinstance(given, list) else []
    return any(int in map(type, item) if isinstance(item, list) else type(item) is int for item in inputs)


def _count_texts(body: Body, field: str) -> int:
    texts = value if isinstance(value := body.get(field), list) else [value]
    if not texts or not set(map(type, texts)) <= {str, dict}:
        raise invalid(field, f'"{field}" is required: a string, an object, or a list of either.')
    return len(texts)
