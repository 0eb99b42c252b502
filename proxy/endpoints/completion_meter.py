"""Meters chat and text completions.

An ordinary chunk is never decoded: its running counts are cut out as bytes, and read only if the
stream ends early. Patterns are safe on JSON here, since a quote inside a string is always escaped.
"""

import re
from typing import Any

from budgets.money import Tokens
from proxy.endpoints.answers import END_MARK, event_data, read_json, read_object, write_json
from proxy.endpoints.meter import Meter, count, counts_pattern, openai_tokens, openai_usage, timings_tokens
from proxy.endpoints.prompts import Prompt
from proxy.engines.facts import dig
from proxy.engines.failures import broken_answer

DONE = b"data: [DONE]"

_UNFINISHED = re.compile(rb'"finish_reason": ?null')
_INDEX = re.compile(rb'"index": ?([0-9]{1,9})')
_RUNNING_COUNTS = {field: counts_pattern(field) for field in ("usage", "timings")}
# The fields of a choice, at any depth, that hold generated text.
_OUTPUT_FIELDS = frozenset(
    {"text", "message", "content", "reasoning_content", "tool_calls", "function", "arguments"}
)
# What a chunk of usage has in common with the others.
_HEAD_FIELDS = ("id", "object", "created", "model", "system_fingerprint")


class CompletionMeter(Meter):
    def reset(self) -> None:
        super().reset()
        self._work = self.request.work
        self._field = self.request.engine.running_counts_field
        self._pattern = _RUNNING_COUNTS[self._field]
        # The latest counts of each choice, and newer ones that have not been decoded.
        self._choices: dict[int, Tokens] = {}
        self._unread: dict[int, bytes] = {}
        self._finished: set[int] = set()
        self._unfinished = self._work.prompts * self._work.choices
        self._last_choice = 0
        # Whether a client that asked for usage has yet to get it, and the chunk that would carry it.
        self._owes_usage = self._work.wants_usage
        self._head: dict[str, Any] = {}
        # For a plain answer that counted only its first choice: what all the choices' text suggests.
        self._output_estimate: int | None = None

    def can_skim(self) -> bool:
        return self._work.sequences == 1 or not self.request.engine.usage_is_per_choice

    def read_usage(self, answer: dict[str, Any]) -> None:
        choices = choices_of(answer)
        super().read_usage(answer)
        if not self.total or self._work.sequences == 1 or not self.request.engine.usage_is_per_choice:
            return
        if self.total.completion == count(answer, "timings", "predicted_n"):
            self._output_estimate = sum(map(self._guess_output, choices))

    def _guess_output(self, choice: object) -> int:
        if self._work.max_tokens and isinstance(choice, dict) and choice.get("finish_reason") == "length":
            return self._work.max_tokens
        return Prompt(_output_texts(choice), 0).guess()

    def counts_every_prompt(self) -> bool:
        # A plain answer from llama.cpp counts the first prompt, and in some versions the first choice.
        work = self._work
        return work.prompts == 1 or work.engine_streams or not self.request.engine.usage_is_per_choice

    def extrapolate(self, counted: Tokens) -> Tokens:
        return counted._replace(completion=max(counted.completion, self._output_estimate or 0))

    def read_event(self, event: bytes) -> bytes | None:
        # The first chunk is decoded, because only there does vLLM say how much was cached.
        if not (self.events and self._unfinished > 0 and _UNFINISHED.search(event)) or b"error" in event:
            return self._read_decoded(event)
        if match := self._pattern.search(event):
            before = event[: match.start()].rstrip()
            if not before.endswith(b","):
                return self._read_decoded(event)
            self._unread[self._choice_of(event)] = match[1]
            if self._field not in self._work.wants_running_counts:
                event = before[:-1] + event[match.end() :]
        self.events += 1
        return self.rename_model(event)

    def count_more(self, running_counts: bytes, events: int) -> None:
        """For ordinary chunks of the only choice, which have gone to the client another way."""
        self._unread[0] = running_counts
        self.events += events

    def close_stream(self) -> bytes | None:
        return None if self._unfinished > 0 else self._close()

    def counted(self) -> Tokens | None:
        if self.total:
            return self.total
        for choice in list(self._unread):
            self._read_unread(choice)
        if not self._choices:
            return None
        # The choices of one prompt are numbered together, and the prompt is counted once.
        prompts: dict[int, Tokens] = {}
        for choice in sorted(self._choices):
            prompts.setdefault(choice // self._work.choices, self._choices[choice])
        return Tokens(
            prompt=sum(tokens.prompt for tokens in prompts.values()),
            completion=sum(tokens.completion for tokens in self._choices.values()),
            cached=sum(tokens.cached for tokens in prompts.values()),
        )

    def _choice_of(self, event: bytes) -> int:
        match = _INDEX.search(event) if self._work.sequences > 1 else None
        return int(match[1]) % self._work.sequences if match else 0

    def _read_unread(self, choice: int) -> None:
        self._note(choice, self._running_tokens(read_json(self._unread.pop(choice))))

    def _close(self) -> bytes:
        if not self.events:
            raise broken_answer("The engine's stream ended before the answer had begun.")
        self.done = True
        if self._owes_usage and (tokens := self.counted()):
            chunk = self._head | {"choices": [], "usage": openai_usage(tokens)}
            return b"data: %b\n\n%b" % (write_json(chunk), DONE)
        return DONE

    def _read_decoded(self, event: bytes) -> bytes | None:
        if (data := event_data(event)) is None:
            return None
        if data == END_MARK:
            return self._close()
        if "model" in (chunk := read_object(data)):
            chunk["model"] = self.request.asked_model
        self.note_id(chunk)
        if self._read_chunk(chunk):
            if self._owes_usage and not self._head:
                self._head = {name: chunk[name] for name in _HEAD_FIELDS if name in chunk}
            for field in ("usage", self._field):
                if field not in self._work.wants_running_counts:
                    chunk.pop(field, None)
        elif chunk.get("usage") is not None:
            # One choice's usage is not the request's. The client gets the sum at the end.
            is_part = self._work.sequences > 1 and self.request.engine.usage_is_per_choice
            if is_part or not self._work.wants_usage or not openai_tokens(chunk["usage"]):
                return None
            self._owes_usage = False
        return b"data: " + write_json(chunk)

    def _read_chunk(self, chunk: dict[str, Any]) -> bool:
        """Notes the chunk's counts and finished choices, and says whether it has any choice."""
        choices = choices_of(chunk)
        for choice in choices:
            self._last_choice = count(choice, "index") % self._work.sequences
            if dig(choice, "finish_reason") and self._last_choice not in self._finished:
                self._finished.add(self._last_choice)
                self._unfinished -= 1
        self.events += bool(choices)
        usage = self.usage_of(chunk)
        if choices or self.request.engine.usage_is_per_choice:
            # llama.cpp sends a choice's usage straight after the chunk that finishes it.
            self._note(self._last_choice, usage or timings_tokens(chunk.get("timings")))
        elif usage:
            self.total = usage
        return bool(choices)

    def _running_tokens(self, counts: object) -> Tokens | None:
        return openai_tokens(counts) if self._field == "usage" else timings_tokens(counts)

    def _note(self, choice: int, tokens: Tokens | None) -> None:
        if tokens:
            cached = max(tokens.cached, self._choices.get(choice, tokens).cached)
            self._choices[choice] = tokens._replace(cached=min(cached, tokens.prompt))
            self._unread.pop(choice, None)


def choices_of(completion: dict[str, Any]) -> list[Any]:
    """Raises the failure, if the engine gave one of them up."""
    choices = completion["choices"] if isinstance(completion.get("choices"), list) else []
    for choice in choices:
        if dig(choice, "finish_reason") in ("error", "abort") or dig(choice, "error"):
            raise broken_answer("The engine gave up before the answer was complete. Try again.")
    return choices


def _output_texts(node: object) -> list[str]:
    if isinstance(node, dict):
        node = [value for field, value in node.items() if field in _OUTPUT_FIELDS]
    if isinstance(node, list):
        return [text for item in node for text in _output_texts(item)]
    return [node] if isinstance(node, str) else []
