"""OpenAI's Responses API, without its stored state."""

import re
from typing import Any

from llmflow.core.config.schema import Model
from proxy.endpoints import fields, tools
from proxy.endpoints.answers import named_event
from proxy.endpoints.base import Endpoint
from proxy.endpoints.event_meter import EventMeter
from proxy.endpoints.prepared import Body, PreparedRequest, Work
from proxy.endpoints.response_stream import RESPONSES, ResponseStream
from proxy.endpoints.rewriting.llamacpp import is_sealed_reasoning
from proxy.engines.failures import broken_answer, from_error_event
from proxy.errors import invalid

# The events that hold the whole response.
_LIFE_CYCLE = frozenset(
    f"response.{state}" for state in ("created", "queued", "in_progress", "completed", "incomplete", "failed")
)
_STATELESS = "The gateway stores no responses, since an engine would let any tenant read them."


class ResponsesMeter(EventMeter):
    delta = re.compile(rb"event: response\.[a-z_.]+\.delta\n")
    stream_format: ResponseStream

    def __init__(self, request: PreparedRequest) -> None:
        self.stream_format = ResponseStream(request.asked_model)
        super().__init__(request)

    def reset(self) -> None:
        super().reset()
        self.stream_format.opening.clear()

    def answer_id(self) -> str:
        if self.request.work.stream:
            # A heartbeat may have named the response before any engine did.
            self._id = ""
            self.note_id(self.stream_format.head)
        return self._id

    def read_usage(self, answer: dict[str, Any]) -> None:
        self.total = self.usage_of(answer) or self.total
        if answer.get("error") or answer.get("status") in ("failed", "cancelled"):
            raise from_error_event({"error": answer.get("error") or {}})

    def read_event(self, event: bytes) -> bytes | None:
        if not (outgoing := super().read_event(event)):
            return None
        stream = self.stream_format
        if not stream.head:
            outgoing = b"\n\n".join([*stream.open(), outgoing])
        stream.events_sent += 1
        return outgoing

    def read_payload(self, kind: str, payload: dict[str, Any], event: bytes) -> bytes | None:
        if kind not in _LIFE_CYCLE:
            return event
        if not isinstance(response := payload.get("response"), dict):
            raise broken_answer(f"The engine's {kind} had no response.")
        self.note_id(response)
        self.read_usage(response)
        if kind == "response.failed":
            raise from_error_event({})
        if "model" in response:
            response["model"] = self.request.asked_model
        stream = self.stream_format
        self.done = kind in ("response.completed", "response.incomplete")
        if not self.done:
            # vLLM sends these before it has begun. Once a heartbeat has opened the stream, they are spare.
            if not stream.head:
                stream.opening[kind] = payload
            return None
        opening = [] if stream.head else stream.open()
        if "id" in response:
            response["id"] = stream.head["id"]
        return b"\n\n".join([*opening, named_event(kind, payload)])


class Responses(Endpoint):
    name = "responses"
    path = "/v1/responses"
    kind = "chat"
    can_fall_back = True
    content_fields = ("input", "previous_input_messages")
    # Hidden reasoning sends no events, so a stream that was cut short would seem to have cost nothing.
    removed_fields = (*fields.LLAMACPP_SIZES, "max_tokens", "include_reasoning")
    error_format = RESPONSES
    meter = ResponsesMeter

    def normalise(self, body: Body, model: Model) -> Work:
        _require_stateless(body)
        if not isinstance(body.get("input"), str | list):
            raise invalid("input", '"input" is required, as a string or a list of items.')
        items = (
            [item for item in body["input"] if isinstance(item, dict)] if type(body["input"]) is list else []
        )
        for item in items:
            _normalise_item(item)
        tools.remove_hosted_tools(body)
        tools.normalise_choice(body)
        if body.get("top_logprobs") == 0:
            # This asks for nothing, but llama.cpp refuses it.
            del body["top_logprobs"]
        is_stated = "max_output_tokens" in body
        limit = fields.output_limit(body, "max_output_tokens", model)
        return Work(
            generates=True,
            max_tokens=limit,
            added_limit="max_output_tokens" if limit and not is_stated else "",
            is_beyond_llamacpp=isinstance(body.get("tool_choice"), dict)
            or "format" in fields.options(body, "text")
            or any(map(is_sealed_reasoning, items)),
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
