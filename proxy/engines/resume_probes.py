"""Finds out whether a server can resume an answer, by cutting one. The gateway and `doctor` both use this."""

import asyncio
import contextlib
import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import orjson

from llmflow.core.request_ids import new_request_id
from proxy.engines import failures
from proxy.engines.client import MAX_PAGE_BYTES, EngineClient, UpstreamClient
from proxy.engines.facts import ServerFacts, dig
from proxy.engines.failures import Fault, UpstreamFailure
from proxy.engines.kinds import ENGINES, VLLM
from proxy.engines.resuming import MAX_SILENT_ENDING, Progress, Step, progress_on
from proxy.engines.sse import EventReader, data_of
from proxy.errors import ApiError

PATHS = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}
# On a full server, each of the probe's requests waits for some answer to end.
TIMEOUT_SECONDS = 900
# What a model may spend on its thought: at first, and at most once earlier tries have doubled that.
THOUGHT_TOKENS, MAX_THOUGHT_TOKENS = 1024, 4096
# More than the probe's prompt takes in any usual template.
PROMPT_TOKENS = 256
# An answer is read for this many events after its thought, and compared for this many after a cut.
ANSWER_EVENTS, COMPARED_EVENTS = 8, 3
# Where two tokens are almost equally likely, a sound server can take either. So several cuts are tried.
CUTS = 3
MAX_STREAM_BYTES = 8 << 20

_NUMBERS = ("twelve", "fifteen", "ten", "twenty", "eleven")
_TOKENIZER_SAMPLE = "<|im_start|><think>Café 12345 你好 🙂</think>\n\n    return x<tool_call>[INST]<|end|>"
# Some of vLLM's parsers take an answer that begins with one of these for a tool call.
_CALL_OPENERS = "[{"
_TOOL = {"type": "function", "function": {"name": "note", "parameters": {"type": "object", "properties": {}}}}
_DIFFERS = "the resumed answers were not the uncut one"


class Outcome(enum.Enum):
    PASSED = enum.auto()
    FAILED = enum.auto()
    # Nothing was proved either way, so it is worth another try.
    INCONCLUSIVE = enum.auto()
    # It refuses the endpoint, as the server of an embedding model does.
    UNSERVED = enum.auto()


@dataclass(frozen=True)
class ResumeFinding:
    outcome: Outcome
    # Why it did not pass.
    reason: str = ""
    # These two are known once it has passed. Servers that differ in either would misread each other's cuts.
    tokenizer: Hashable = None
    thinks: bool = False
    # Whether it has also passed for a request that declares tools.
    with_tools: bool = True

    def allows(self, has_tools: bool) -> bool:
        return self.outcome is Outcome.PASSED and (self.with_tools or not has_tools)


async def probe_resuming(
    client: EngineClient,
    key: str | None,
    facts: ServerFacts,
    model: str,
    endpoint: str,
    tries: int = 0,
    *,
    timeout: float = TIMEOUT_SECONDS,
) -> ResumeFinding:
    """Sends one request at a time. `tries` counts the earlier probes, so that this one can differ."""
    probe = _Probe(UpstreamClient("", client, key), facts, model, endpoint, tries)
    try:
        async with asyncio.timeout(timeout):
            return await probe.run()
    except _NotPassed as verdict:
        return verdict.finding
    except TimeoutError:
        return ResumeFinding(Outcome.INCONCLUSIVE, f"it did not finish within {timeout:g} s")
    except OSError:
        return ResumeFinding(Outcome.INCONCLUSIVE, "the connection to it failed")
    except ApiError as error:
        return ResumeFinding(Outcome.INCONCLUSIVE, f"a request to it failed ({error.code})")


class _NotPassed(Exception):
    def __init__(self, outcome: Outcome, reason: str) -> None:
        self.finding = ResumeFinding(outcome, reason)


@dataclass(frozen=True)
class _Event:
    data: bytes
    step: Step
    thought: str
    content: str


@dataclass
class _Answer:
    events: list[_Event] = field(default_factory=list)
    thought: str = ""
    content: str = ""
    content_events: int = 0

    def add(self, event: _Event) -> None:
        self.events.append(event)
        self.thought += event.thought
        self.content += event.content
        self.content_events += bool(event.content.strip())

    def after(self, cut: int) -> "_Answer | None":
        """What a resume from that event has to bring. None if that would prove nothing."""
        rest = _Answer()
        for event in self.events[cut + 1 :]:
            if rest.content_events < COMPARED_EVENTS:
                rest.add(event)
        if self.events[cut].thought:
            return rest if rest.thought.strip() else None
        is_like_the_start = self.content.lstrip().startswith(rest.content.lstrip())
        return rest if rest.content_events == COMPARED_EVENTS and not is_like_the_start else None


class _Probe:
    def __init__(
        self, upstream: UpstreamClient, facts: ServerFacts, model: str, endpoint: str, tries: int
    ) -> None:
        self._upstream, self._model, self._path = upstream, model, PATHS[endpoint]
        self._engine = ENGINES[facts.engine or "vllm"]
        self._max_tokens = min(THOUGHT_TOKENS << min(tries, 8), MAX_THOUGHT_TOKENS)
        if context := facts.context_of(model):
            self._max_tokens = min(self._max_tokens, max(context - PROMPT_TOKENS, context // 2))
        # The next word of a count is as certain as a word can be, and needs little thought.
        task = f"Count from one to {_NUMBERS[tries % len(_NUMBERS)]} in words."
        self._is_chat = endpoint == "chat"
        self._prompt: dict[str, Any] = (
            {"messages": [{"role": "user", "content": f"{task} Think only briefly."}]}
            if self._is_chat
            else {"prompt": f"{task}\nOne, two, three,"}
        )

    async def run(self) -> ResumeFinding:
        # A request can turn reasoning on or off, and an engine parses the answer differently for each.
        body, answer = await self._first_answer()
        if answer.thought and not answer.content_events:
            raise _NotPassed(
                Outcome.INCONCLUSIVE, f"no answer followed its thought in {self._max_tokens} tokens"
            )
        if answer.thought:
            await self._prove(body, answer, in_thought=True)
        await self._prove(body, answer, in_thought=False)
        with_tools = not (self._is_chat and self._engine is VLLM) or await self._keeps_brackets(body, answer)
        if answer.thought and "chat_template_kwargs" in body:
            body = self._body(thinks=False)
            direct = await self._read(
                body, self._progress(), lambda so_far: bool(so_far.thought) or _is_enough(so_far)
            )
            if not direct.thought:
                await self._prove(body, direct, in_thought=False)
        # A proxy may pass on only /v1. Such a server's answers can go on on no other.
        tokens = await self._tokenize(_TOKENIZER_SAMPLE) or [self._upstream.client.base_url, self._model]
        return ResumeFinding(Outcome.PASSED, "", orjson.dumps(tokens), bool(answer.thought), with_tools)

    async def _first_answer(self) -> tuple[dict[str, Any], _Answer]:
        # With a tokenizer of Mistral's, vLLM refuses any argument for the template.
        for body in [self._body(thinks=True), self._body()] if self._is_chat else [self._body()]:
            try:
                return body, await self._read(body, self._progress(), _is_enough)
            except ApiError as error:
                if error.status != 400 or error.code == "context_length_exceeded":
                    raise
        raise _NotPassed(Outcome.UNSERVED, "it refuses such requests")

    async def _prove(self, body: dict[str, Any], answer: _Answer, *, in_thought: bool) -> None:
        if answer.events and answer.events[0].step is Step.NO_RETURN:
            raise _NotPassed(Outcome.FAILED, "it sends no token IDs")
        cuts = [
            number
            for number, event in enumerate(answer.events)
            if event.step is Step.CHECKPOINT and bool(event.thought) == in_thought
        ]
        # The last ones, so that a thought soon ends and shows whether its end is still seen.
        usable = ((cut, rest) for cut in reversed(cuts) if (rest := answer.after(cut)))
        faults = []
        for _, (cut, rest) in zip(range(CUTS), usable, strict=False):
            if not (fault := _fault(answer, rest, await self._resume(body, answer, cut, rest))):
                return
            faults.append(fault)
        where = "in its thought" if in_thought else "after its thought" if answer.thought else "in its answer"
        if not faults:
            raise _NotPassed(Outcome.INCONCLUSIVE, f"there was no safe place to cut {where}")
        if _DIFFERS in faults or len(faults) < 2:
            raise _NotPassed(Outcome.INCONCLUSIVE, f"cut {where}, {_DIFFERS}")
        raise _NotPassed(Outcome.FAILED, f"cut {where}, {faults[0]}")

    async def _keeps_brackets(self, body: dict[str, Any], answer: _Answer) -> bool:
        """vLLM's parsers see only the text after a cut, so `items[len(x)]` can turn into a call of `len`."""
        cut = [event.step is Step.CHECKPOINT and not event.thought for event in answer.events].index(True)
        for opener in _CALL_OPENERS:
            # After a letter, since some tokenizers put a space before the first token.
            if not (tokens := await self._tokenize(f"a{opener}")):
                return False
            resumed, progress = self._cut(body, answer, cut)
            resumed |= {
                "tools": [_TOOL],
                "logit_bias": {str(tokens[-1]): 100},
                "max_tokens": MAX_SILENT_ENDING,
            }
            try:
                if not (await self._read(resumed, progress, _is_enough)).content:
                    return False
            except ApiError as error:
                # It was started with no parser for tools.
                if error.status == 400:
                    return False
                raise
        return True

    def _cut(self, body: dict[str, Any], answer: _Answer, cut: int) -> tuple[dict[str, Any], Progress]:
        """The request that goes on from that event."""
        progress, resumed = self._progress(), dict(body)
        for event in answer.events[: cut + 1]:
            progress.add(orjson.loads(progress.without_prompt(event.data)))
        progress.rewind()
        progress.resume(resumed)
        return resumed, progress

    async def _resume(self, body: dict[str, Any], answer: _Answer, cut: int, rest: _Answer) -> _Answer:
        resumed, progress = self._cut(body, answer, cut)
        # A token may bring no event, as half a character or a tag does.
        resumed["max_tokens"] = min(resumed["max_tokens"], 4 * len(rest.events) + 16)
        try:
            return await self._read(
                resumed, progress, lambda so_far: len(so_far.content) >= len(rest.content)
            )
        except ApiError as error:
            if isinstance(error, UpstreamFailure) and error.fault is Fault.BROKEN_ANSWER:
                raise _NotPassed(
                    Outcome.FAILED, error.message.replace("The engine", "it", 1).rstrip(".")
                ) from None
            if error.status == 400:
                raise _NotPassed(Outcome.FAILED, "it refuses the request that resumes an answer") from None
            raise

    async def _read(
        self, body: dict[str, Any], progress: Progress, is_enough: Callable[[_Answer], bool]
    ) -> _Answer:
        answer, events, page = _Answer(), EventReader(), bytearray()

        def read(piece: bytes) -> bool:
            page.extend(piece)
            if response.status_code != 200:
                return len(page) > MAX_PAGE_BYTES
            for data in filter(None, map(data_of, events.feed(piece))):
                if data == b"[DONE]" or is_enough(answer):
                    return True
                answer.add(_read_event(data, progress))
            return len(page) > MAX_STREAM_BYTES or is_enough(answer)

        response = await self._upstream.post(self._path, orjson.dumps(body), 0, f"probe_{new_request_id()}")
        with contextlib.closing(response):
            await response.wait_for_headers()
            await response.pass_body_to(read)
        if response.status_code != 200:
            raise failures.from_response(response.status_code, bytes(page))
        return answer

    async def _tokenize(self, text: str) -> list[Any]:
        body = {"model": self._model, self._engine.text_field: text, self._engine.special_tokens_field: False}
        status, answer = await self._upstream.client.ask("/tokenize", self._upstream.key, body)
        if status >= 500:
            raise failures.from_answer(status, answer)
        return tokens if isinstance(tokens := dig(answer, "tokens"), list) else []

    def _progress(self) -> Progress:
        return progress_on(self._engine, self._max_tokens)

    def _body(self, thinks: bool | None = None) -> dict[str, Any]:
        body = {"model": self._model, "stream": True, "temperature": 0, "max_tokens": self._max_tokens}
        if thinks is not None:
            body["chat_template_kwargs"] = {"enable_thinking": thinks, "thinking": thinks}
        return body | self._prompt | self._progress().asks_for


def _is_enough(answer: _Answer) -> bool:
    return answer.content_events >= ANSWER_EVENTS


def _read_event(data: bytes, progress: Progress) -> _Event:
    try:
        chunk = orjson.loads(progress.without_prompt(data))
    except orjson.JSONDecodeError:
        chunk = None
    if not isinstance(chunk, dict):
        raise failures.broken_answer("The engine sent an event that is not a JSON object.")
    if chunk.get("error"):
        raise failures.from_error_event(chunk)
    choice = choices[0] if (choices := chunk.get("choices")) and isinstance(choices, list) else None
    thought = dig(choice, "delta", "reasoning") or dig(choice, "delta", "reasoning_content")
    content = dig(choice, "delta", "content") or dig(choice, "text")
    return _Event(data, progress.add(chunk), str(thought or ""), str(content or ""))


def _fault(uncut: _Answer, wanted: _Answer, got: _Answer) -> str | None:
    # A template has its own whitespace around the end of a thought.
    trim = str.lstrip if wanted.thought else str
    if got.thought.rstrip() == wanted.thought.rstrip() and trim(got.content).startswith(trim(wanted.content)):
        return None
    if not (got.thought + got.content).strip():
        return "it sent no more text"
    if _begin_alike(got.thought, uncut.thought) or (
        not wanted.thought and _begin_alike(got.content, uncut.content)
    ):
        return "it repeated the text that it had sent"
    if wanted.thought and not got.thought:
        return "it took the rest of its thought for the answer"
    if wanted.thought and got.thought.startswith(wanted.thought.rstrip()) and not got.content:
        return "it took its answer for reasoning"
    return _DIFFERS


def _begin_alike(one: str, other: str) -> bool:
    return bool(words := one.split()[:2]) and words == other.split()[:2]
