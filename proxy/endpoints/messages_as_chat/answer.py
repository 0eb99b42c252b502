"""Turns a chat completion, plain or streamed, into a message."""

from typing import Any

from budgets.money import Tokens
from proxy.endpoints.answers import END_MARK, event_data, named_event, read_json, read_object
from proxy.endpoints.completion_meter import choices_of
from proxy.endpoints.meter import openai_tokens, timings_tokens
from proxy.endpoints.prepared import Body
from proxy.engines.facts import dig
from proxy.engines.failures import broken_answer

_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


def message_of(completion: Body, echoed: str) -> Body:
    """`echoed` is what the engine repeats of the request before its own words."""
    if not isinstance(said := dig(choice := _first_choice(completion), "message"), dict):
        raise broken_answer("The engine's answer had no message.")
    blocks: list[Body] = []
    if thought := _thought(said):
        blocks.append({"type": "thinking", "thinking": thought, "signature": ""})
    if text := str(said.get("content") or "").removeprefix(echoed):
        blocks.append({"type": "text", "text": text})
    blocks += [_tool_use(call) | {"input": _arguments(call)} for call in _calls(said)]
    return _message(completion, _tokens(completion)) | _ending(choice) | {"content": blocks}


class MessageEvents:
    """Translates one stream. A block ends when a piece of another kind, or of another tool call, arrives."""

    def __init__(self) -> None:
        self._events: list[bytes] = []
        self._tokens: Tokens | None = None
        self._ending: Body | None = None
        self._has_started = False
        self._blocks = 0
        self._open_block: object = None

    def translate(self, event: bytes) -> list[bytes]:
        if (data := event_data(event)) is None:
            return []
        if data == END_MARK:
            self._ending = self._ending or _ending({})
            return self.close()
        chunk = read_object(data)
        self._note_tokens(_tokens(chunk))
        self._chunk, self._events = chunk, []
        choice = _first_choice(chunk)
        if isinstance(delta := choice.get("delta"), dict):
            self._add_pieces(delta)
        if choice.get("finish_reason"):
            self._start()
            self._ending = _ending(choice)
        return self._events

    def close(self) -> list[bytes]:
        """The last events, or none if the answer never finished."""
        self._events = []
        if self._ending and self._has_started:
            self._end_block()
            self._add("message_delta", delta=self._ending, usage=_usage(self._tokens))
            self._add("message_stop")
        return self._events

    def _note_tokens(self, tokens: Tokens | None) -> None:
        if tokens:
            # vLLM does not repeat the cached count on every chunk.
            self._tokens = tokens._replace(
                cached=max(tokens.cached, self._tokens.cached if self._tokens else 0)
            )

    def _add_pieces(self, delta: Body) -> None:
        if thought := _thought(delta):
            self._begin_block("thinking", {"type": "thinking", "thinking": "", "signature": ""})
            self._add_delta(type="thinking_delta", thinking=thought)
        if text := delta.get("content"):
            self._begin_block("text", {"type": "text", "text": ""})
            self._add_delta(type="text_delta", text=text)
        for call in _calls(delta):
            self._begin_block(("tool", dig(call, "index")), _tool_use(call) | {"input": {}})
            if arguments := dig(call, "function", "arguments"):
                self._add_delta(type="input_json_delta", partial_json=arguments)

    def _start(self) -> None:
        """Not before the first output, since llama.cpp gives the prompt's count only with that."""
        if not self._has_started:
            self._has_started = True
            tokens = self._tokens and self._tokens._replace(completion=0)
            self._add("message_start", message=_message(self._chunk, tokens))

    def _begin_block(self, identity: object, block: Body) -> None:
        self._start()
        if identity != self._open_block:
            self._end_block()
            self._open_block = identity
            self._add("content_block_start", index=self._blocks, content_block=block)

    def _end_block(self) -> None:
        if self._open_block:
            self._add("content_block_stop", index=self._blocks)
            self._open_block, self._blocks = None, self._blocks + 1

    def _add_delta(self, **delta: Any) -> None:
        self._add("content_block_delta", index=self._blocks, delta=delta)

    def _add(self, kind: str, **fields: Any) -> None:
        self._events.append(named_event(kind, {"type": kind, **fields}))


def _first_choice(completion: Body) -> Body:
    choices = choices_of(completion)
    return choices[0] if choices and isinstance(choices[0], dict) else {}


def _tokens(completion: Body) -> Tokens | None:
    return openai_tokens(completion.get("usage")) or timings_tokens(completion.get("timings"))


def _calls(said: Body) -> list[Any]:
    return said["tool_calls"] if isinstance(said.get("tool_calls"), list) else []


def _message(completion: Body, tokens: Tokens | None) -> Body:
    head: Body = {"id": completion.get("id"), "type": "message", "role": "assistant", "content": []}
    return head | {"stop_reason": None, "stop_sequence": None, "usage": _usage(tokens)}


def _ending(choice: Body) -> Body:
    # Only vLLM says which stop sequence it met.
    if isinstance(sequence := choice.get("stop_reason"), str):
        return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
    return {
        "stop_reason": _STOP_REASONS.get(str(choice.get("finish_reason")), "end_turn"),
        "stop_sequence": None,
    }


def _usage(tokens: Tokens | None) -> Body:
    if tokens is None:
        return {}
    counts = {"input_tokens": tokens.prompt - tokens.cached, "cache_read_input_tokens": tokens.cached}
    return counts | {"output_tokens": tokens.completion}


def _thought(said: Body) -> Any:
    return said.get("reasoning_content") or said.get("reasoning")


def _tool_use(call: object) -> Body:
    return {"type": "tool_use", "id": dig(call, "id"), "name": dig(call, "function", "name")}


def _arguments(call: object) -> Any:
    """Empty if the output limit cut the call short, which `stop_reason` says."""
    given = dig(call, "function", "arguments")
    arguments = read_json(given) if isinstance(given, str) else given
    return arguments if isinstance(arguments, dict) else {}
