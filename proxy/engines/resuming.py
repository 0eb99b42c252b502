"""Where a streamed answer can be cut, and the request that goes on from there.

A cut anywhere else corrupts the answer without a sign. An engine's parsers hold back whitespace and what may
be the start of a tag, which is then lost. After half a character, vLLM sends the whole prompt as the answer.
"""

import enum
import re
import sys
import unicodedata
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import orjson

from proxy.engines.facts import dig
from proxy.engines.failures import broken_answer
from proxy.engines.kinds import VLLM, Engine

# Text that has been tokenized anew can be a little longer, and has to fit the context.
CONTEXT_MARGIN = 32
VLLM_DEFAULT_COMPLETION_TOKENS = 16
# The most tokens that an answer can end in without showing any: a closing tag, whitespace and the end.
MAX_SILENT_ENDING = 3

_PROMPT_IDS = re.compile(rb'"prompt_token_ids":(\s*+\[)')
_ANSWER_IDS = re.compile(rb'"token_ids":(\s*+\[)')


class Step(enum.Enum):
    """What one event is to the answer."""

    # It names the role, and has no output.
    OPENING = enum.auto()
    CHECKPOINT = enum.auto()
    # Only a later checkpoint can keep it.
    BETWEEN = enum.auto()
    # No checkpoint can follow, as in a tool call.
    NO_RETURN = enum.auto()


class Progress(ABC):
    """One answer as far as its last checkpoint, through all its attempts.

    Give each event to `without_prompt`, and then decoded to `add`. After a cut, `rewind` and then `resume`.
    """

    # What a request has to ask for, besides a stream.
    asks_for: ClassVar[dict[str, bool]]

    def __init__(self, max_tokens: int | None, context: int | None) -> None:
        self._max_tokens, self._context = max_tokens, context
        # Output tokens: at the last checkpoint, by the last event, and when this attempt began.
        self.kept = self.produced = self.resumed_at = 0
        self.reasoning_tokens = self._kept_reasoning = 0
        self._has_content = self._kept_has_content = self._is_finished = self._is_at_seam = False

    @property
    @abstractmethod
    def size(self) -> int:
        """The bytes that it keeps."""

    def without_prompt(self, event: bytes) -> bytes:
        """Raises a failure if the event shows that the engine has started again instead of going on."""
        return event

    def without_additions(self, event: bytes) -> bytes:
        """The event as it would be without `asks_for`."""
        return event

    def add(self, chunk: dict[str, Any]) -> Step:
        choices = chunk.get("choices")
        if not (choices and type(choices) is list and type(choice := choices[0]) is dict):
            return Step.BETWEEN
        delta = choice["delta"] if type(choice.get("delta")) is dict else {}
        content = delta.get("content") or choice.get("text") or ""
        thought = delta.get("reasoning") or delta.get("reasoning_content") or ""
        if type(content) is not str or type(thought) is not str:
            return Step.NO_RETURN
        before = self.produced
        is_whole = self._take(chunk, choice, content, thought)
        if self._is_at_seam:
            self._check_seam(bool(content or delta.get("tool_calls")), thought, choice.get("finish_reason"))
        if thought:
            self.reasoning_tokens += self.produced - before
        # llama.cpp can only be given reasoning that comes before the answer.
        if delta.get("tool_calls") or (thought and self._has_content):
            return Step.NO_RETURN
        self._has_content = self._has_content or bool(content)
        self._is_finished = self._is_finished or bool(choice.get("finish_reason"))
        if self._is_finished or not (content or thought):
            return Step.OPENING if "role" in delta and not self._is_finished else Step.BETWEEN
        if not (is_whole and is_word((thought + content).lstrip())) or (thought and content):
            return Step.BETWEEN
        if self.room() < 0:
            return Step.BETWEEN
        self.kept, self._kept_reasoning = self.produced, self.reasoning_tokens
        self._kept_has_content = self._has_content
        self._keep()
        return Step.CHECKPOINT

    def rewind(self) -> None:
        """Forgets what came after the last checkpoint."""
        self.produced = self.resumed_at = self.kept
        self.reasoning_tokens, self._has_content = self._kept_reasoning, self._kept_has_content
        self._is_finished, self._is_at_seam = False, self.kept > 0
        self._drop()

    def resume(self, body: dict[str, Any]) -> None:
        """Turns the first request into the one that goes on from the last checkpoint."""
        if self.kept:
            self._append_to(body)
            if "max_tokens" in body:
                body["max_tokens"] -= self.kept

    def _check_seam(self, has_output: bool, thought: str, finish_reason: object) -> None:
        """For each event of a resumed attempt, up to the first that shows something."""
        if thought and self._has_content:
            raise broken_answer("The engine took the rest of the answer for reasoning.")
        self._is_at_seam = not (has_output or thought)
        if self._is_at_seam and finish_reason and self.produced - self.resumed_at > MAX_SILENT_ENDING:
            raise broken_answer("The engine sent no more text, though it generated some.")

    def room(self) -> int:
        """How many more tokens can be checkpoints. With none to ask for, an engine refuses or adds one."""
        room = sys.maxsize if self._max_tokens is None else self._max_tokens - self.produced - 1
        return room if self._context is None else min(room, self._context - CONTEXT_MARGIN - self._length())

    @abstractmethod
    def _take(self, chunk: dict[str, Any], choice: dict[str, Any], content: str, thought: str) -> bool:
        """Counts the event in `produced`, and says whether the engine is known to hold nothing back."""

    @abstractmethod
    def _length(self) -> int:
        """The tokens of the prompt and the answer so far."""

    @abstractmethod
    def _keep(self) -> None: ...

    @abstractmethod
    def _drop(self) -> None: ...

    @abstractmethod
    def _append_to(self, body: dict[str, Any]) -> None: ...


def progress_on(engine: Engine, max_tokens: int | None = None, context: int | None = None) -> Progress:
    return (TokenProgress if engine is VLLM else TextProgress)(max_tokens, context)


class TokenProgress(Progress):
    """vLLM goes on from token IDs. They are kept as it wrote them, since few answers are ever paused."""

    asks_for: ClassVar[dict[str, bool]] = {"return_token_ids": True}

    def __init__(self, max_tokens: int | None, context: int | None) -> None:
        super().__init__(max_tokens, context)
        # The prompt's and then the answer's, with commas between.
        self._ids = bytearray()
        self._prompt_tokens = self._kept_bytes = 0
        self._awaits_prompt = True

    @property
    def size(self) -> int:
        return len(self._ids)

    def without_prompt(self, event: bytes) -> bytes:
        if self._awaits_prompt:
            event, ids = _cut_list(event, _PROMPT_IDS)
            if ids:
                self._take_prompt(ids.replace(b" ", b""))
        return event

    def without_additions(self, event: bytes) -> bytes:
        return _cut_list(event, _ANSWER_IDS)[0]

    def keep_more(self, ids: bytes, count: int) -> None:
        """Moves the checkpoint on by tokens of the same kind as its own. Each ID has a comma before it."""
        self._ids += ids
        self._kept_bytes = len(self._ids)
        self.kept = self.produced = self.produced + count
        if not self._has_content:
            self.reasoning_tokens = self._kept_reasoning = self.reasoning_tokens + count

    def _take_prompt(self, ids: bytes) -> None:
        self._awaits_prompt = False
        if not self.kept:
            self._ids, self._prompt_tokens, self._kept_bytes = bytearray(ids), 0, len(ids)
        elif ids != self._ids:
            raise _started_again()

    def add(self, chunk: dict[str, Any]) -> Step:
        if self._awaits_prompt and chunk.get("choices"):
            if self.kept:
                raise _started_again()
            return Step.NO_RETURN
        if self._ids and not self._prompt_tokens:
            # Counting a long prompt's IDs would delay its first token.
            stated = dig(chunk, "usage", "prompt_tokens")
            self._prompt_tokens = stated if type(stated) is int and stated > 0 else self._ids.count(b",") + 1
        return super().add(chunk)

    def _take(self, chunk: dict[str, Any], choice: dict[str, Any], content: str, thought: str) -> bool:
        if not (ids := choice.get("token_ids")) or type(ids) is not list:
            return False
        self._ids += b"," + orjson.dumps(ids)[1:-1]
        self.produced += len(ids)
        return len(ids) == 1

    def _length(self) -> int:
        return self._prompt_tokens + self.produced

    def _keep(self) -> None:
        self._kept_bytes = len(self._ids)

    def _drop(self) -> None:
        del self._ids[self._kept_bytes :]
        self._awaits_prompt = True

    def _append_to(self, body: dict[str, Any]) -> None:
        ids = orjson.loads(b"[" + self._ids + b"]")
        if "messages" in body:
            body["kv_transfer_params"] = {"prompt_token_ids": ids}
        else:
            body["prompt"] = ids
            body.setdefault("max_tokens", VLLM_DEFAULT_COMPLETION_TOKENS)


class TextProgress(Progress):
    """llama.cpp goes on from text, which it tokenizes anew."""

    asks_for: ClassVar[dict[str, bool]] = {"timings_per_token": True}

    def __init__(self, max_tokens: int | None, context: int | None) -> None:
        super().__init__(max_tokens, context)
        self._content, self._thought = bytearray(), bytearray()
        self._kept_bytes = (0, 0)
        self._timings: object = None

    @property
    def size(self) -> int:
        return len(self._content) + len(self._thought)

    def _take(self, chunk: dict[str, Any], choice: dict[str, Any], content: str, thought: str) -> bool:
        self._content += content.encode(errors="replace")
        self._thought += thought.encode(errors="replace")
        # Of several events that one token causes, only the last has timings.
        if type(predicted := dig(chunk, "timings", "predicted_n")) is not int or predicted < 1:
            return False
        self.produced, self._timings = self.resumed_at + predicted, chunk["timings"]
        return True

    def _length(self) -> int:
        counts = (dig(self._timings, name) for name in ("cache_n", "prompt_n", "predicted_n"))
        return sum(count for count in counts if type(count) is int)

    def _keep(self) -> None:
        self._kept_bytes = len(self._content), len(self._thought)

    def _drop(self) -> None:
        del self._content[self._kept_bytes[0] :], self._thought[self._kept_bytes[1] :]

    def _append_to(self, body: dict[str, Any]) -> None:
        content = self._content.decode()
        if "messages" not in body:
            prompt = body["prompt"]
            body["prompt"] = (prompt if isinstance(prompt, str) else prompt[0]) + content
            return
        # The template puts its own whitespace after the reasoning.
        said = {"role": "assistant", "content": content, "reasoning_content": self._thought.decode().rstrip()}
        body["messages"] = [*body["messages"], said]
        body["continue_final_message"] = "content" if content else "reasoning_content"
        body["add_generation_prompt"] = False


def is_word(text: str) -> bool:
    """Hindi and Thai write vowels as marks, which `isalnum` does not count."""
    return text.isalnum() or (not text.isascii() and all(unicodedata.category(c)[0] in "LMN" for c in text))


def _cut_list(event: bytes, field: re.Pattern[bytes]) -> tuple[bytes, bytes]:
    """Puts null for a list of numbers, and returns those too. A quote in a string is always escaped."""
    if not (opening := field.search(event)) or (end := event.find(b"]", opening.end())) < 0:
        return event, b""
    return event[: opening.start(1)] + b"null" + event[end + 1 :], event[opening.end() : end]


def _started_again() -> Exception:
    return broken_answer("The engine began the answer again instead of going on with it.")
