"""OpenAI's Responses API, without its stored state."""

import re
from typing import Any

from budgets.money import Tokens
from llmflow.core.config.schema import Model
from proxy.endpoints import fields, tools
from proxy.endpoints.base import Endpoint
from proxy.endpoints.error_formats import ErrorFormat
from proxy.endpoints.event_meter import EventMeter, named_event
from proxy.endpoints.meter import count
from proxy.endpoints.prepared import Body, Work
from proxy.engines.failures import from_error_event
from proxy.errors import ApiError, invalid

_STATELESS = "The gateway stores no responses, since an engine would let any tenant read them."


class ResponsesErrors(ErrorFormat):
    def error_event(self, error: ApiError) -> bytes:
        # The API's own event is flat, but only a nested error makes OpenAI's SDK raise.
        described = self.describe(error)
        return named_event("error", described | {"type": "error", "error": described}) + b"\n\n"


class ResponsesMeter(EventMeter):
    delta = re.compile(rb"event: response\.[a-z_.]+\.delta\n")

    def reset(self) -> None:
        super().reset()
        self._opening: dict[str, bytes] = {}

    def read_usage(self, answer: dict[str, Any]) -> None:
        if isinstance(usage := answer.get("usage"), dict) and "input_tokens" in usage:
            prompt = count(usage, "input_tokens")
            cached = count(usage, "input_tokens_details", "cached_tokens")
            self.total = Tokens(prompt, count(usage, "output_tokens"), min(cached, prompt))

    def read_event(self, event: bytes) -> bytes | None:
        if (outgoing := super().read_event(event)) and self._opening:
            outgoing = b"\n\n".join([*self._opening.values(), outgoing])
            self._opening.clear()
        return outgoing

    def read_payload(self, kind: str, payload: dict[str, Any], event: bytes) -> bytes | None:
        if kind == "error":
            raise from_error_event(payload)
        if not isinstance(response := payload.get("response"), dict):
            return event
        if "model" in response:
            response["model"] = self.request.asked_model
        if kind in ("response.created", "response.in_progress") and not self.events:
            # vLLM sends these before it has begun. Until they go out, the request can still be moved.
            self._opening[kind] = named_event(kind, payload)
            return None
        self.read_usage(response)
        if kind == "response.failed":
            raise from_error_event(response)
        self.done = kind in ("response.completed", "response.incomplete")
        return named_event(kind, payload)


class Responses(Endpoint):
    name = "responses"
    path = "/v1/responses"
    content_fields = ("input", "previous_input_messages")
    # Hidden reasoning sends no events, so a stream that was cut short would seem to have cost nothing.
    removed_fields = (*fields.LLAMACPP_SIZES, "max_tokens", "include_reasoning")
    error_format = ResponsesErrors()
    meter = ResponsesMeter

    def normalise(self, body: Body, model: Model) -> Work:
        _require_stateless(body)
        if not isinstance(body.get("input"), str | list):
            raise invalid("input", '"input" is required, as a string or a list of items.')
        for item in body["input"] if isinstance(body["input"], list) else ():
            if isinstance(item, dict):
                _normalise_item(item)
        tools.remove_hosted_tools(body)
        tools.normalise_choice(body)
        is_stated = "max_output_tokens" in body
        limit = fields.output_limit(body, "max_output_tokens", model)
        return Work(
            generates=True,
            max_tokens=limit,
            added_limit="max_output_tokens" if limit and not is_stated else "",
            is_beyond_llamacpp=isinstance(body.get("tool_choice"), dict)
            or "format" in fields.options(body, "text"),
            stream=fields.flag(body, "stream"),
        )


def _require_stateless(body: Body) -> None:
    for field in ("previous_response_id", "conversation", "prompt"):
        if field in body:
            raise invalid(field, f'{_STATELESS} Leave out "{field}", and send the whole history as "input".')
    if fields.flag(body, "background"):
        raise invalid("background", f'{_STATELESS} Leave out "background", and wait or stream.')
    body["store"] = False


def _normalise_item(item: Body) -> None:
    fields.drop_nulls(item)
    if item.get("type") == "item_reference" or item.keys() == {"id"}:
        raise invalid(
            "input",
            f'{_STATELESS} So there is no item to refer to. Set "store" to false (in Vercel\'s AI SDK, '
            "providerOptions.openai.store), and the client will send the whole history.",
        )
    if item.get("role") == "assistant":
        # The API lets it be left out, and llama.cpp does not.
        item.setdefault("type", "message")
    tools.remove_hosted_tools(item)
