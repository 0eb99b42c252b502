"""Gathers the events of a stream into the plain answer that the engine would have given.

What is gathered is kept as JSON text, so that it takes as much memory as it counts for.
"""

from abc import ABC, abstractmethod
from typing import Any

import orjson

from proxy.endpoints.answers import END_MARK, event_data, read_json, read_object, write_json
from proxy.endpoints.completion_meter import CompletionMeter, choices_of
from proxy.endpoints.meter import Meter, count
from proxy.engines.client import trimmed
from proxy.engines.failures import broken_answer
from proxy.engines.kinds import LLAMACPP, VLLM

# The fields of a choice, at any depth, of whose text each event has the next piece.
_TEXT_FIELDS = frozenset({"text", "content", "reasoning", "reasoning_content", "refusal", "arguments"})
# What vLLM leaves out of its events, and writes as null in a plain answer.
_NULL_IN_ANSWER = (
    "service_tier",
    "system_fingerprint",
    "kv_transfer_params",
    "ec_transfer_params",
    "metrics",
)
_NULL_IN_CHOICE = ("logprobs", "stop_reason", "token_ids", "routed_experts", "weight_versions")
_NULL_IN_MESSAGE = ("content", "refusal", "audio", "function_call", "reasoning")
_NULL_ABOUT_PROMPT = ("prompt_logprobs", "prompt_token_ids")


class Gatherer(ABC):
    """For one attempt."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        # The bytes that it keeps.
        self.size = 0

    def add(self, event: bytes) -> None:
        """Takes each event as the engine sent it, and shows it to the meter."""
        self._meter.read_event(event)
        self._keep(event)

    def end(self, rest: bytes) -> None:
        """For a stream that the engine closed before its last event. Raises unless the answer is whole."""
        self._meter.end_of_stream(rest)
        if read_json(event_data(rest) or b"") is not None:
            self._keep(rest)

    @abstractmethod
    def answer(self) -> bytes:
        """As the client should get it. Call it once the meter is done."""

    @abstractmethod
    def _keep(self, event: bytes) -> None: ...


def gatherer_for(meter: Meter) -> Gatherer:
    return _Completion(meter) if isinstance(meter, CompletionMeter) else _Response(meter)


class _Response(Gatherer):
    """The last event holds the whole response."""

    def _keep(self, event: bytes) -> None:
        if self._meter.done:
            self._last, self.size = event, len(event)

    def answer(self) -> bytes:
        request, response = self._meter.request, read_object(event_data(self._last) or b"")["response"]
        if request.engine is LLAMACPP and "created_at" in response:
            # Its events leave this out. It stamps both times as the answer ends.
            response.setdefault("completed_at", response["created_at"])
        for item in response.get("output") or ():
            # Each engine gives reasoning one status in a stream, and another in a plain answer.
            if item.get("type") == "reasoning":
                item["status"] = "completed" if request.engine is LLAMACPP else None
        return write_json(response | {"model": request.asked_model})


class _Growing:
    """A string or a list that comes in pieces."""

    def __init__(self, first: str | list[Any]) -> None:
        self._is_list, self._inside = isinstance(first, list), bytearray()

    def __len__(self) -> int:
        return len(self._inside)

    def extend(self, piece: str | list[Any]) -> int:
        """Returns by how many bytes it grew."""
        if isinstance(piece, list) != self._is_list:
            raise broken_answer("The engine's events did not fit together.")
        written = write_json(piece)[1:-1]
        if self._is_list and self._inside and written:
            written = b"," + written
        self._inside += written
        return len(written)

    def take_json(self) -> orjson.Fragment:
        """Empties it, so that a long answer is not in memory three times over."""
        inside, self._inside = self._inside, bytearray()
        return orjson.Fragment((b"[%b]" if self._is_list else b'"%b"') % inside)


class _Completion(Gatherer):
    """A chat or a text completion."""

    def __init__(self, meter: Meter) -> None:
        super().__init__(meter)
        self._head: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}
        self._choices: dict[int, dict[str, Any]] = {}

    def _keep(self, event: bytes) -> None:
        if (data := event_data(event)) is None or data == END_MARK:
            return
        chunk = read_object(data)
        for choice in choices_of(chunk):
            if isinstance(choice, dict):
                self._merge(self._choices.setdefault(count(choice, "index"), {}), choice)
        if isinstance(usage := chunk.pop("usage", None), dict):
            # vLLM's first event has details of the prompt that its last leaves out.
            for field, value in usage.items():
                earlier = self._usage.get(field)
                if isinstance(earlier, dict) and isinstance(value, dict):
                    earlier.update(value)
                else:
                    self._usage[field] = value
        self._head |= chunk | {"choices": [], "created": self._head.get("created", chunk.get("created"))}

    def _merge(self, whole: dict[str, Any], part: dict[str, Any]) -> None:
        for field, value in part.items():
            if field not in whole:
                self.size += len(field) + len('"":null,')
            if value is None:
                whole.setdefault(field, None)
            elif field == "tool_calls" and isinstance(value, list):
                for call in (call for call in value if isinstance(call, dict)):
                    self._merge(_part_of(_part_of(whole, field), count(call, "index")), call)
            elif isinstance(value, dict):
                self._merge(_part_of(whole, field), value)
            elif isinstance(value, list) or (isinstance(value, str) and field in _TEXT_FIELDS):
                if not isinstance(whole.get(field), _Growing):
                    whole[field] = _Growing(value)
                self.size += whole[field].extend(value)
            elif whole.get(field) in (None, ""):
                whole[field] = value

    def answer(self) -> bytes:
        request = self._meter.request
        choices = [choice for _, choice in sorted(self._choices.items())]
        answer = self._head | {"model": request.asked_model, "choices": choices, "usage": self._whole_usage()}
        if is_chat := any("delta" in choice for choice in choices):
            answer["object"] = "chat.completion"
            for choice in choices:
                choice["message"] = self._message(choice.pop("delta", None) or {})
        if request.engine is VLLM:
            _add_nulls(answer, *_NULL_IN_ANSWER, *((*_NULL_ABOUT_PROMPT, "prompt_text") if is_chat else ()))
            for choice in choices:
                _add_nulls(choice, *_NULL_IN_CHOICE, *(() if is_chat else _NULL_ABOUT_PROMPT))
        return trimmed(orjson.dumps(answer, default=_Growing.take_json))

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [
                {field: value for field, value in call.items() if field != "index"}
                for _, call in sorted(calls.items())
            ]
        if self._meter.request.engine is VLLM:
            _add_nulls(message, *_NULL_IN_MESSAGE)
        if not message.get("content"):
            has_other_output = calls or message.get("reasoning") or message.get("reasoning_content")
            message["content"] = None if has_other_output and self._meter.request.engine is VLLM else ""
        return {"role": "assistant"} | message

    def _whole_usage(self) -> dict[str, Any] | None:
        """llama.cpp's events count each choice apart, and the meter has added them up."""
        if not (tokens := self._meter.counted()):
            return None
        usage = self._usage | {
            "prompt_tokens": tokens.prompt,
            "completion_tokens": tokens.completion,
            "total_tokens": tokens.total,
        }
        is_vllm = self._meter.request.engine is VLLM
        if isinstance(details := usage.get("prompt_tokens_details"), dict):
            details["cached_tokens"] = tokens.cached
            _add_nulls(details, *(("created_cache_tokens", "multimodal_tokens") if is_vllm else ()))
        _add_nulls(usage, *(("prompt_tokens_details", "completion_tokens_details") if is_vllm else ()))
        return usage


def _part_of(whole: dict[Any, Any], key: str | int) -> dict[Any, Any]:
    if not isinstance(part := whole.get(key), dict):
        part = whole[key] = {}
    return part


def _add_nulls(holder: dict[str, Any], *fields: str) -> None:
    for field in fields:
        holder.setdefault(field, None)
