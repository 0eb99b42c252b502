import math

from llmflow.config.schema import Model
from proxy.endpoints import fields
from proxy.endpoints.base import Endpoint
from proxy.engines import Engine
from proxy.errors import invalid
from proxy.request import Body, Work

# An input is pooled in one pass, so it is far less work than a generation.
INPUTS_PER_SLOT = 32


class Embeddings(Endpoint):
    name = "embeddings"
    path = "/v1/embeddings"
    content_fields = ("messages",)

    def normalise(self, body: Body, model: Model, engine: Engine) -> Work:
        # vLLM's binary formats carry no usage.
        if body.get("encoding_format") not in (None, "float", "base64"):
            raise invalid("encoding_format", '"encoding_format" must be "float" or "base64".')
        if fields.flag(body, "stream"):
            raise invalid("stream", "Embeddings cannot be streamed.")
        inputs = self._count_conversations(body) if "messages" in body else fields.count_inputs(body, "input")
        return Work(sequences=math.ceil(inputs / INPUTS_PER_SLOT), prompts=inputs)

    def _count_conversations(self, body: Body) -> int:
        """vLLM also embeds a conversation, or a list of them."""
        if "input" in body:
            raise invalid("messages", 'Send either "input" or "messages".')
        if (
            isinstance(batch := body["messages"], list)
            and batch
            and all(isinstance(item, list) for item in batch)
        ):
            return len(batch)
        fields.messages(body)
        return 1
