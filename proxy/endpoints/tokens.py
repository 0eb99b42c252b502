"""Tokenize and detokenize.

vLLM calls the text "prompt" and llama.cpp calls it "content". A client need not know which of them
serves a model: it may send either, and is answered with both.
"""

from llmflow.core.config.schema import Model
from proxy.endpoints import fields
from proxy.endpoints.answers import read_object, write_json
from proxy.endpoints.base import Endpoint
from proxy.endpoints.meter import FreeMeter
from proxy.endpoints.prepared import Body, PreparedRequest, Work
from proxy.endpoints.rewriting.parsing import decode, encode
from proxy.errors import invalid

# The call is free, and an engine builds an answer many times its size.
MAX_CHARACTERS = 2 * 1024 * 1024


class TokensMeter(FreeMeter):
    def read_answer(self, body: bytes) -> bytes:
        answer = read_object(body)
        if isinstance(tokens := answer.get("tokens"), list):
            answer["count"] = len(tokens)
        if (text := answer.get("prompt", answer.get("content"))) is not None:
            answer["prompt"] = answer["content"] = text
        self.done = True
        return write_json(answer)


class Tokenize(Endpoint):
    name = "tokenize"
    path = "/tokenize"
    content_fields = ("messages",)
    rewrites_for_engine = True
    meter = TokensMeter

    def normalise(self, body: Body, model: Model) -> Work:
        fields.no_stream(body)
        if sum(field in body for field in ("prompt", "content", "messages")) != 1:
            raise invalid("prompt", 'Send exactly one of "prompt", "content" and "messages".')
        if "messages" in body:
            fields.messages(body)
        else:
            _normalise_text(body)
        return Work(free=True)

    def for_engine(self, request: PreparedRequest) -> tuple[str, bytes]:
        body, engine = decode(request.body), request.engine
        if "messages" not in body:
            body |= {
                engine.text_field: body.pop("prompt"),
                engine.special_tokens_field: body.pop("add_special"),
            }
        elif not engine.tokenizes_messages:
            raise invalid("messages", 'This model tokenizes only text. Send "prompt" instead.')
        return self.path, encode(body)


class Detokenize(Endpoint):
    name = "detokenize"
    path = "/detokenize"
    meter = TokensMeter

    def normalise(self, body: Body, model: Model) -> Work:
        fields.no_stream(body)
        tokens = body.get("tokens")
        if not isinstance(tokens, list) or not all(map(_is_token, tokens)):
            raise invalid("tokens", '"tokens" is required, as a list of token IDs.')
        return Work(free=True)


def _normalise_text(body: Body) -> None:
    field = "prompt" if "prompt" in body else "content"
    if not isinstance(text := body.pop(field), str):
        raise invalid(field, f'"{field}" must be a string.')
    if len(text) > MAX_CHARACTERS:
        raise invalid(field, f'"{field}" may have {MAX_CHARACTERS} characters. Send less at once.')
    # Each spelling keeps the default of the engine that it comes from.
    special = field == "prompt"
    for flag in ("add_special", "add_special_tokens"):
        if body.get(flag) is not None:
            special = fields.flag(body, flag)
        body.pop(flag, None)
    body |= {"prompt": text, "add_special": special}


def _is_token(value: object) -> bool:
    return type(value) is int and 0 <= value <= fields.MAX_INTEGER
