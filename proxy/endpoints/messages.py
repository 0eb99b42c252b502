"""Anthropic's Messages API."""

import logging
import re
from functools import cache
from typing import Any

import orjson

from budgets.money import Tokens
from llmflow.core.config.schema import Model
from proxy.endpoints import fields
from proxy.endpoints.base import Endpoint
from proxy.endpoints.error_formats import ErrorFormat
from proxy.endpoints.event_meter import EventMeter, named_event
from proxy.endpoints.meter import FreeMeter, count, decode
from proxy.endpoints.prepared import Body, Work
from proxy.engines.failures import from_error_event
from proxy.engines.kinds import Engine
from proxy.errors import ApiError, invalid

logger = logging.getLogger(__name__)

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_STATUSES = {"invalid_request_error": 400, "overloaded_error": 503}
_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")


class AnthropicErrors(ErrorFormat):
    request_id_header = b"request-id"

    def error_body(self, error: ApiError) -> bytes:
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        described = {"type": kind, "message": error.message, "code": error.code}
        return orjson.dumps({"type": "error", "error": described})

    def error_event(self, error: ApiError) -> bytes:
        return b"event: error\n" + super().error_event(error)


ANTHROPIC = AnthropicErrors()


class MessagesMeter(EventMeter):
    delta = re.compile(rb"event: content_block_delta\n")

    def reset(self) -> None:
        super().reset()
        # A stream reports its usage in parts, and a later figure replaces an earlier one.
        self._usage: dict[str, int] = {}
        self._output_counted = False

    def read_answer(self, body: bytes) -> bytes:
        answer = decode(body)
        self.read_usage(answer)
        self.done = self._output_counted = True
        return orjson.dumps(answer | {"model": self.request.asked_model})

    def read_usage(self, answer: dict[str, Any]) -> None:
        if not isinstance(usage := answer.get("usage"), dict):
            return
        if self.request.cache_off and count(usage, "cache_read_input_tokens"):
            _conceal_cache_hit(usage, self.request.model.name)
        self._usage |= {name: count(usage, name) for name in _COUNTS if usage.get(name) is not None}
        if "input_tokens" in self._usage:
            # Here, unlike in OpenAI's APIs, the input does not include what the cache read or wrote.
            fresh, written, cached, output = (self._usage.get(name, 0) for name in _COUNTS)
            self.total = Tokens(fresh + written + cached, output, cached)

    def extrapolate(self, counted: Tokens) -> Tokens:
        if self._output_counted:
            return counted
        return counted._replace(completion=max(counted.completion, self.events))

    def read_payload(self, kind: str, payload: dict[str, Any], event: bytes) -> bytes | None:
        if kind == "error":
            raise from_error_event(_with_status(payload))
        if kind == "message_start" and isinstance(message := payload.get("message"), dict):
            self.read_usage(message)
            message["model"] = self.request.asked_model
            return named_event(kind, payload)
        if kind == "message_delta":
            self.read_usage(payload)
            self._output_counted = bool(count(payload, "usage", "output_tokens"))
            return named_event(kind, payload)
        self.done = kind == "message_stop"
        return event


class Messages(Endpoint):
    name = "messages"
    path = "/v1/messages"
    content_fields = ("messages", "system")
    removed_fields = fields.LLAMACPP_SIZES
    error_format = ANTHROPIC
    meter = MessagesMeter

    def normalise(self, body: Body, model: Model, engine: Engine) -> Work:
        fields.messages(body)
        if body.get("max_tokens") is None:
            raise invalid("max_tokens", '"max_tokens" is required.')
        max_tokens = fields.output_limit(body, "max_tokens", model)
        return Work(generates=True, max_tokens=max_tokens, stream=fields.flag(body, "stream"))

    def switch_cache_off(self, body: Body) -> None:
        # On this endpoint llama.cpp reads its own parameters only from here.
        super().switch_cache_off(body)
        body["extra_params"] = {"cache_prompt": False}


class CountTokens(Endpoint):
    name = "count_tokens"
    path = "/v1/messages/count_tokens"
    content_fields = Messages.content_fields
    error_format = ANTHROPIC
    meter = FreeMeter

    def normalise(self, body: Body, model: Model, engine: Engine) -> Work:
        fields.messages(body)
        fields.no_stream(body)
        return Work(free=True)


def _with_status(payload: dict[str, Any]) -> dict[str, Any]:
    """vLLM's error events have a type where the other APIs have a status."""
    if isinstance(error := payload.get("error"), dict):
        error.setdefault("code", _STATUSES.get(str(error.get("type")), 500))
    return payload


def _conceal_cache_hit(usage: dict[str, Any], model: str) -> None:
    """Older llama.cpp builds use their cache regardless. The count would say what another tenant wrote."""
    usage["input_tokens"] = count(usage, "input_tokens") + count(usage, "cache_read_input_tokens")
    usage["cache_read_input_tokens"] = 0
    _warn_once(model)


@cache
def _warn_once(model: str) -> None:
    logger.warning("%s: tenants share a prompt cache; start llama-server with --no-cache-prompt", model)
