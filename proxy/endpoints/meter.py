"""Reads an engine's token counts from an answer as it passes."""

import re
from typing import Any

import orjson

from budgets.money import Tokens
from proxy.endpoints.prepared import PreparedRequest
from proxy.engines.facts import dig
from proxy.engines.failures import broken_answer

MAX_COUNT = 2**31 - 1

_MODEL_FIELD = re.compile(rb'"model":\s*"(?:[^"\\]|\\.)*+"')


class Meter:
    """One for the whole request. This one reads plain answers; an endpoint that streams has a subclass."""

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
        self._their_model = b""

    def counted(self) -> Tokens | None:
        """The engine's own count so far."""
        return self.total

    def counts_every_prompt(self) -> bool:
        return True

    def extrapolate(self, counted: Tokens) -> Tokens:
        """What to bill, where the engine is known to have counted only a part."""
        return counted

    def read_answer(self, body: bytes) -> bytes:
        """A plain answer, as the client should get it."""
        answer = decode(body)
        self.read_usage(answer)
        self.done = True
        if answer.get("model", self.request.asked_model) == self.request.asked_model:
            return body
        return orjson.dumps(answer | {"model": self.request.asked_model})

    def read_usage(self, answer: dict[str, Any]) -> None:
        self.total = openai_tokens(answer.get("usage"))

    def read_event(self, event: bytes) -> bytes | None:
        """One event as the client should get it, or None to hold it back. Sets `done` at the last."""
        raise NotImplementedError

    def end_of_stream(self) -> bytes:
        """The closing event, for a stream that the engine closed before `done`."""
        raise broken_answer("The engine's stream ended before the answer was complete.")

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


def decode(data: bytes) -> dict[str, Any]:
    try:
        if isinstance(value := orjson.loads(data), dict):
            return value
    except orjson.JSONDecodeError:
        pass
    raise broken_answer("The engine's answer was not a JSON object.")


def count(fields: object, *path: str) -> int:
    """A token count from nested JSON; zero if it is absent, null or absurd."""
    value = dig(fields, *path)
    return value if isinstance(value, int) and 0 <= value <= MAX_COUNT else 0


def openai_tokens(usage: object) -> Tokens | None:
    if not isinstance(usage, dict) or not isinstance(usage.get("prompt_tokens"), int):
        return None
    prompt, cached = count(usage, "prompt_tokens"), count(usage, "prompt_tokens_details", "cached_tokens")
    return Tokens(prompt, count(usage, "completion_tokens"), min(cached, prompt))


def timings_tokens(timings: object) -> Tokens | None:
    """llama.cpp's running counts."""
    if not isinstance(timings, dict):
        return None
    cached = count(timings, "cache_n")
    return Tokens(cached + count(timings, "prompt_n"), count(timings, "predicted_n"), cached)
