"""GET /tokenizer_info: the special tokens and the chat template, for a client that builds its own prompts."""

from urllib.parse import urlencode

import orjson

from llmflow.core.config.schema import Model
from proxy.endpoints.answers import read_object
from proxy.endpoints.base import Endpoint
from proxy.endpoints.meter import FreeMeter
from proxy.endpoints.prepared import Body, PreparedRequest, Work
from proxy.engines.kinds import LLAMACPP

# The engines' answers also hold paths and settings of the server, which are not a caller's to know.
SHOWN_ENDINGS = ("_token", "_tokens")
SHOWN_FIELDS = frozenset({
    "tokenizer_class", "chat_template", "model_max_length", "vocab_size", "added_tokens_decoder",
    "add_prefix_space", "clean_up_tokenization_spaces", "padding_side", "truncation_side",
})  # fmt: skip


class TokenizerInfoMeter(FreeMeter):
    def read_answer(self, body: bytes) -> bytes:
        answer = read_object(body)
        shown = [name for name in answer if name in SHOWN_FIELDS or name.endswith(SHOWN_ENDINGS)]
        self.done = True
        return orjson.dumps({name: answer[name] for name in shown})


class TokenizerInfo(Endpoint):
    name = "tokenizer_info"
    path = "/tokenizer_info"
    meter = TokenizerInfoMeter

    def normalise(self, body: Body, model: Model) -> Work:
        return Work(free=True)

    def for_engine(self, request: PreparedRequest) -> tuple[str, bytes]:
        if request.engine is LLAMACPP:
            # It has no such route, but its properties hold the same facts under the same names.
            return f"/props?{urlencode({'model': request.model.served_name})}", b""
        return self.path, b""


TOKENIZER_INFO = TokenizerInfo()
