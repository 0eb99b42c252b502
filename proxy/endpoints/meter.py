"""Reads an engine's token counts from an answer as it passes."""

import re
from typing import Any

import orjson

from budgets.money import Tokens
from proxy.endpoints.answers import END_MARK, event_data, read_json, read_object, write_json
from proxy.endpoints.error_formats import StreamFormat
from proxy.endpoints.prepared import PreparedRequest
from proxy.engines.facts import dig
from proxy.engines.failures import broken_answer
from proxy.engines.kinds import LLAMACPP
from proxy.errors import ApiError, invalid

MAX_COUNT = 2**31 - 1
# No stream moves while an answer is parsed, and vectors or log-probabilities can run to many megabytes.
MAX_PARSED_BYTES = 256 * 1024

# What is recorded must be an ID and nothing else, whatever the engine sends.
_ID = re.compile(r"[\w-]{1,96}", re.ASCII)
# A tool call's ID has no such prefix, or else comes after the answer's.
_ID_FIELD = re.compile(rb'"id": ?"((?:chatcmpl|cmpl|embd)-[\w-]{1,80})"')
# Engines put the ID before the long part of an answer, or after it.
_ID_WITHIN_BYTES = 2048
_MODEL_FIELD = re.compile(rb'"model":\s*"(?:[^"\\]|\\.)*+"')


class Meter:
    """One for the whole request. This one reads plain answers; an endpoint that streams has a subclass."""

    stream_format = StreamFormat()
    # Set if `most_produced` will be asked, which can cost a little for each event.
    is_topped_up = False

    def __init__(self, request: PreparedRequest) -> None:
        self.request = request
        self._our_model = b'"model":' + orjson.dumps(request.asked_model)
        self.reset()

    def reset(self) -> None:
        """Begins an attempt, forgetting any earlier one of which the client got nothing."""
        # Whether the whole answer has been seen.
        self.done = False
        # Events that carried output, from which a stream with no count is estimated.
        self.events = 0
        self.total: Tokens | None = None
        self._their_model, self._id = b"", ""

    def answer_id(self) -> str:
        """The `id` in the body that the client gets, by which people look a request up."""
        return self._id

    def note_id(self, answer: dict[str, Any]) -> None:
        if not self._id and isinstance(id := answer.get("id"), str) and _ID.fullmatch(id):
            self._id = id

    def counted(self) -> Tokens | None:
        """The engine's own count so far."""
        return self.total

    def most_produced(self) -> int:
        """The most output tokens that the events so far can stand for."""
        counted = self.counted()
        return max(self.events, counted.completion if counted else 0)

    def counts_every_prompt(self) -> bool:
        return True

    def extrapolate(self, counted: Tokens) -> Tokens:
        """What to bill, where the engine is known to have counted only a part."""
        return counted

    def read_answer(self, body: bytes) -> bytes:
        """A plain answer, as the client should get it."""
        if len(body) > MAX_PARSED_BYTES and self._skim_usage(body):
            self.done = True
            if match := _ID_FIELD.search(body[:_ID_WITHIN_BYTES] + body[-_ID_WITHIN_BYTES:]):
                self._id = match[1].decode()
            return self.rename_model(body)
        if not (answer := read_object(body)):
            raise broken_answer("The engine's answer was empty.")
        self.note_id(answer)
        self.read_usage(answer)
        self.done = True
        if answer.get("model", self.request.asked_model) == self.request.asked_model:
            return body
        return write_json(answer | {"model": self.request.asked_model})

    def can_skim(self) -> bool:
        """Whether the usage is all that is needed of an answer, and no object in it is the client's own."""
        return False

    def _skim_usage(self, body: bytes) -> bool:
        """A quote in a string is always escaped, so this finds only the engine's own field."""
        if self.can_skim() and body[-16:].rstrip().endswith(b"}") and (start := body.rfind(b'"usage":')) > 0:
            match = counts_pattern("usage").match(body, start)
            self.total = openai_tokens(read_json(match[1])) if match else None
        return self.total is not None

    def read_usage(self, answer: dict[str, Any]) -> None:
        self.total = self.usage_of(answer) or timings_tokens(answer.get("timings"))

    def usage_of(self, answer: dict[str, Any]) -> Tokens | None:
        """To an empty prompt, llama.cpp answers with the counts of whoever had the slot before."""
        tokens = openai_tokens(answer.get("usage"))
        if tokens and not tokens.prompt and self.request.engine is LLAMACPP:
            raise no_prompt()
        return tokens

    def read_event(self, event: bytes) -> bytes | None:
        """One event as the client should get it, or None to hold it back. Sets `done` at the last."""
        raise NotImplementedError

    def end_of_stream(self, rest: bytes = b"") -> bytes:
        """The last events of a stream that the engine closed before `done`.

        `rest` is what no blank line had ended: an event, a part of one, or a plain error.
        """
        data, events = event_data(rest), []
        if data and (data == END_MARK or read_json(data) is not None):
            events.append(self.read_event(rest))
        if not self.done:
            events.append(self.close_stream())
        if not self.done:
            raise broken_answer("The engine's stream ended before the answer was complete.")
        return b"\n\n".join(filter(None, events))

    def close_stream(self) -> bytes | None:
        """Sets `done` if the answer is whole, and returns the closing event that the engine left out."""
        return None

    def rename_model(self, event: bytes) -> bytes:
        """Puts in the name that the client asked for. The engine's spelling is learnt once."""
        if not self._their_model:
            if not (match := _MODEL_FIELD.search(event)):
                return event
            self._their_model = match[0]
        return event.replace(self._their_model, self._our_model, 1)


class FreeMeter(Meter):
    """For a call that runs no model, and so costs nothing however it ends."""

    def counted(self) -> Tokens:
        return Tokens()


def no_prompt() -> ApiError:
    return invalid(None, "The prompt comes to no tokens, so this model has nothing to continue.")


def counts_pattern(field: str) -> re.Pattern[bytes]:
    """Matches the field and its object, which may hold others one level deep."""
    return re.compile(rb'"%b": ?(\{[^{}]*+(?:\{[^{}]*+\}[^{}]*+)*+\})' % field.encode())


def count(fields: object, *path: str) -> int:
    """A token count from nested JSON; zero if it is absent, null or absurd."""
    value = dig(fields, *path)
    if type(value) is not int:
        is_digits = isinstance(value, str) and len(value) <= 10 and value.isdecimal()
        if not (is_digits or (isinstance(value, float) and value.is_integer())):
            return 0
        value = int(value)
    return value if 0 <= value <= MAX_COUNT else 0


def openai_tokens(usage: object) -> Tokens | None:
    """From the usage of chat, pooling or Responses. One that is all zeros only stands in for a count."""
    if not isinstance(usage, dict):
        return None
    names = (
        ("input_tokens", "output_tokens")
        if "input_tokens" in usage
        else ("prompt_tokens", "completion_tokens")
    )
    prompt, completion = count(usage, names[0]), count(usage, names[1])
    # An older vLLM gives a rerank nothing but its total.
    if usage.get(names[0]) is None:
        prompt = max(0, count(usage, "total_tokens") - completion)
    elif usage.get(names[1]) is None:
        completion = max(0, count(usage, "total_tokens") - prompt)
    cached = min(prompt, count(usage, f"{names[0]}_details", "cached_tokens"))
    return Tokens(prompt, completion, cached) if prompt or completion else None


def timings_tokens(timings: object) -> Tokens | None:
    """llama.cpp's running counts."""
    cached, completion = count(timings, "cache_n"), count(timings, "predicted_n")
    prompt = min(cached + count(timings, "prompt_n"), MAX_COUNT)
    return Tokens(prompt, completion, cached) if prompt or completion else None


def openai_usage(tokens: Tokens) -> dict[str, object]:
    return {
        "prompt_tokens": tokens.prompt,
        "completion_tokens": tokens.completion,
        "total_tokens": tokens.total,
        "prompt_tokens_details": {"cached_tokens": tokens.cached},
    }
