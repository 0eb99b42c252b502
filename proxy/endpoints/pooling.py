"""Embeddings, rerank and score: many inputs, one pass over each, and nothing generated."""

import math
from abc import abstractmethod

from llmflow.core.config.schema import Model
from proxy.endpoints import fields
from proxy.endpoints.base import Endpoint
from proxy.endpoints.prepared import Body, Work
from proxy.errors import invalid

# An input is pooled in one pass, so it is far less work than a generation.
INPUTS_PER_SLOT = 32

_FOREIGN_TOKENS = (
    "Token IDs from another model's tokenizer would be embedded as other words. Send text: in LangChain, set "
    'check_embedding_ctx_length=False. If they are this model\'s own IDs, add "own_token_ids": true.'
)


class Pooling(Endpoint):
    @abstractmethod
    def count_inputs(self, body: Body) -> int: ...

    def normalise(self, body: Body, model: Model) -> Work:
        fields.no_stream(body)
        inputs = self.count_inputs(body)
        return Work(sequences=math.ceil(inputs / INPUTS_PER_SLOT), prompts=inputs)


class Embeddings(Pooling):
    name = "embeddings"
    path = "/v1/embeddings"
    # vLLM takes conversations in either.
    content_fields = ("input", "messages")
    # Given this, llama.cpp embeds it instead, and answers in a form that has no usage.
    removed_fields = ("content",)

    def normalise(self, body: Body, model: Model) -> Work:
        work = super().normalise(body, model)
        are_own = fields.flag(body, "own_token_ids") or model.own_token_ids
        body.pop("own_token_ids", None)
        if not are_own and _has_token_ids(body.get("input")):
            raise invalid("input", _FOREIGN_TOKENS)
        return work

    def count_inputs(self, body: Body) -> int:
        # vLLM's binary formats carry no usage either.
        if body.get("encoding_format") not in (None, "float", "base64"):
            raise invalid("encoding_format", '"encoding_format" must be "float" or "base64".')
        return self._count_conversations(body) if "messages" in body else fields.count_inputs(body, "input")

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
    # Cohere's clients call this one. It is the same to vLLM, and unknown to llama.cpp.
    aliases = ("/v2/rerank",)
    content_fields = ("query", "documents")
    # Given this, llama.cpp answers in a form that has no usage.
    removed_fields = ("texts",)

    def count_inputs(self, body: Body) -> int:
        if not isinstance(body.get("query"), str | dict):
            raise invalid("query", '"query" is required, as a string or an object.')
        return _count_texts(body, "documents")


class Score(Pooling):
    name = "score"
    path = "/v1/score"
    engines = ("vllm",)
    pairs = (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2"))
    content_fields = tuple(dict.fromkeys(field for pair in pairs for field in pair))

    def count_inputs(self, body: Body) -> int:
        # With a second pair in the body, the engine might score one that was not counted.
        given = tuple(field for field in self.content_fields if field in body)
        if given not in self.pairs:
            spellings = "; ".join(f'"{first}" and "{second}"' for first, second in self.pairs)
            raise invalid(None, f"Send exactly one of these pairs: {spellings}.")
        return max(_count_texts(body, field) for field in given)


def _has_token_ids(given: object) -> bool:
    inputs = given if isinstance(given, list) else []
    return any(int in map(type, item) if isinstance(item, list) else type(item) is int for item in inputs)


def _count_texts(body: Body, field: str) -> int:
    texts = value if isinstance(value := body.get(field), list) else [value]
    if not texts or not set(map(type, texts)) <= {str, dict}:
        raise invalid(field, f'"{field}" is required: a string, an object, or a list of either.')
    return len(texts)
