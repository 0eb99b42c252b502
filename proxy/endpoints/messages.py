"""Anthropic's Messages API."""

import re
from typing import Any

import orjson

from budgets.money import Tokens
from llmflow.core.config.schema import Model
from proxy.endpoints import fields
from proxy.endpoints.answers import named_event, read_object, write_json
from proxy.endpoints.base import Endpoint
from proxy.endpoints.completions import ChatCompletions, ask_for_counts
from proxy.endpoints.error_formats import ErrorFormat, StreamFormat
from proxy.endpoints.event_meter import EventMeter
from proxy.endpoints.messages_as_chat.answer import MessageEvents, message_of
from proxy.endpoints.messages_as_chat.request import chat_request, prefill_of
from proxy.endpoints.meter import FreeMeter, count
from proxy.endpoints.prepared import Body, PreparedRequest, Work
from proxy.endpoints.rewriting.parsing import decode, encode
from proxy.engines.facts import dig
from proxy.engines.failures import broken_answer
from proxy.errors import ApiError, invalid

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_STOP = named_event("message_stop", {"type": "message_stop"})
_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")


class AnthropicErrors(ErrorFormat):
    request_id_header = b"request-id"

    def error_body(self, error: ApiError) -> bytes:
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        # Clients shorten their history when they meet these words.
        lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
        described = {"type": kind, "message": lead + error.message, "code": error.code}
        return orjson.dumps({"type": "error", "error": described})

    def error_event(self, error: ApiError) -> bytes:
        return b"event: error\n" + super().error_event(error)


ANTHROPIC = AnthropicErrors()


class MessageStream(StreamFormat):
    def heartbeat(self) -> bytes:
        return b'event: ping\ndata: {"type":"ping"}\n\n'


class MessagesMeter(EventMeter):
    stream_format = MessageStream()
    delta = re.compile(rb"event: content_block_delta\n")

    def reset(self) -> None:
        super().reset()
        # A stream reports its usage in parts, and a later figure replaces an earlier one.
        self._usage: dict[str, int] = {}
        self._output_counted = self._has_stop_reason = False
        self._from_chat = MessageEvents() if self.request.as_chat else None

    def read_event(self, event: bytes) -> bytes | None:
        return (
            self._read_all(self._from_chat.translate(event)) if self._from_chat else super().read_event(event)
        )

    def close_stream(self) -> bytes | None:
        if self._from_chat:
            return self._read_all(self._from_chat.close())
        return self._read_all([_STOP]) if self._has_stop_reason else None

    def _read_all(self, events: list[bytes]) -> bytes | None:
        return b"\n\n".join(filter(None, map(super().read_event, events))) or None

    def read_answer(self, body: bytes) -> bytes:
        answer, request = read_object(body), self.request
        if request.as_chat:
            answer = message_of(answer, request.echoed)
        elif not answer:
            raise broken_answer("The engine's answer was empty.")
        self.note_id(answer)
        self.read_usage(answer)
        self.done = self._output_counted = True
        return write_json(answer | {"model": self.request.asked_model})

    def read_usage(self, answer: dict[str, Any]) -> None:
        if not isinstance(usage := answer.get("usage"), dict):
            return
        given = {name: count(usage, name) for name in _COUNTS if usage.get(name) is not None}
        # No prompt is empty, so zeros only stand in for what another event counts.
        has_prompt = any(map(given.get, _COUNTS[:-1]))
        self._usage |= {name: value for name, value in given.items() if has_prompt or name == "output_tokens"}
        if self._usage.keys() - {"output_tokens"}:
            # Here, unlike in OpenAI's APIs, the input does not include what the cache read or wrote.
            fresh, written, cached, output = (self._usage.get(name, 0) for name in _COUNTS)
            self.total = Tokens(fresh + written + cached, output, cached)

    def extrapolate(self, counted: Tokens) -> Tokens:
        if self._output_counted:
            return counted
        return counted._replace(completion=max(counted.completion, self.events))

    def read_payload(self, kind: str, payload: dict[str, Any], event: bytes) -> bytes | None:
        if kind == "message_start" and isinstance(message := payload.get("message"), dict):
            self.note_id(message)
            self.read_usage(message)
            message["model"] = self.request.asked_model
            return named_event(kind, payload)
        if kind == "message_delta":
            self.read_usage(payload)
            self._output_counted = bool(count(payload, "usage", "output_tokens"))
            self._has_stop_reason = bool(dig(payload, "delta", "stop_reason"))
            return named_event(kind, payload)
        self.done = kind == "message_stop"
        return event


class Messages(Endpoint):
    name = "messages"
    path = "/v1/messages"
    kind = "chat"
    can_fall_back = True
    content_fields = ("messages", "system")
    removed_fields = fields.LLAMACPP_SIZES
    error_format = ANTHROPIC
    meter = MessagesMeter
    can_go_as_chat = True

    def normalise(self, body: Body, model: Model) -> Work:
        fields.messages(body)
        if body.get("max_tokens") is None:
            raise invalid("max_tokens", '"max_tokens" is required.')
        _require_results_from_user(body["messages"])
        return Work(
            generates=True,
            max_tokens=fields.output_limit(body, "max_tokens", model),
            is_beyond_llamacpp=dig(body, "tool_choice", "type") in ("tool", "none"),
            stream=fields.flag(body, "stream"),
        )

    def for_engine(self, request: PreparedRequest) -> tuple[str, bytes]:
        if not request.as_chat:
            return super().for_engine(request)
        chat = chat_request(body := decode(request.body))
        request.echoed = prefill_of(body) if request.engine.echoes_prefill and not request.work.stream else ""
        if request.work.stream:
            ask_for_counts(chat, Work())
        return ChatCompletions.path, encode(chat)


class CountTokens(Endpoint):
    name = "count_tokens"
    path = "/v1/messages/count_tokens"
    content_fields = Messages.content_fields
    error_format = ANTHROPIC
    meter = FreeMeter

    def normalise(self, body: Body, model: Model) -> Work:
        fields.messages(body)
        fields.no_stream(body)
        return Work(free=True)


def _require_results_from_user(messages: list[Body]) -> None:
    """In another's turn, vLLM writes a result out as text, with any media that were counted as media."""
    for message in messages:
        blocks = message.get("content") if message.get("role") != "user" else None
        if isinstance(blocks, list) and any(dig(block, "type") == "tool_result" for block in blocks):
            raise invalid("messages", 'A "tool_result" block belongs in a message of the "user".')
