"""Turns a plain request into a stream for the engine, where its events add up to the same answer."""

from collections.abc import Collection

from proxy.endpoints.completions import ask_for_counts
from proxy.endpoints.prepared import Body, PreparedRequest
from proxy.endpoints.rewriting.parsing import decode, encode
from proxy.engines.facts import dig
from proxy.engines.kinds import LLAMACPP, VLLM, Engine

_EVERYWHERE = frozenset({
    "model", "stream", "user", "metadata", "store", "safety_identifier", "prompt_cache_key", "cache_prompt",
    "seed", "temperature", "top_p", "top_k", "min_p", "ignore_eos", "min_tokens", "stop",
    "presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_penalty",
})  # fmt: skip
_WITH_A_TEMPLATE = _EVERYWHERE | {"tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"}
# By endpoint, the fields with which an engine is known to stream the answer that it would give whole.
_STREAMED_ALIKE = {
    "chat": _WITH_A_TEMPLATE
    | {"messages", "max_tokens", "n", "logprobs", "top_logprobs", "response_format", "reasoning_effort"},
    "completions": _EVERYWHERE | {"prompt", "max_tokens", "n", "logprobs"},
    "responses": _WITH_A_TEMPLATE | {"input", "max_output_tokens", "instructions", "text", "reasoning"},
}


def send_as_stream(request: PreparedRequest, endpoint: str, engines: Collection[Engine]) -> None:
    """Sets `work.is_gathered`, or leaves the request as it is. It may go to any of `engines`."""
    if endpoint not in _STREAMED_ALIKE or request.work.may_hide_all_output:
        return
    body = decode(request.body)
    if (
        body.keys() <= _STREAMED_ALIKE[endpoint]
        and not (VLLM in engines and _differs_on_vllm(body, request.body))
        and not (LLAMACPP in engines and _differs_on_llamacpp(body))
    ):
        body["stream"] = True
        if endpoint != "responses":
            ask_for_counts(body, request.work)
        request.body, request.work.is_gathered = encode(body), True


def _differs_on_vllm(body: Body, written: bytes) -> bool:
    """Its parsers of calls and of reasoning have separate code for streams. A text completion has neither."""
    # It streams a malformed call as a call, and a plain answer has it as text. A stop string delays the text
    # but not its tokens, and a tag in the prompt can pass for the answer's: both misplace reasoning's end.
    if "prompt" in body:
        return False
    # The parser for OLMo's reasoning drops text from a stream that has fallen behind.
    return bool(
        body.get("tools") or body.get("stop") or b"</think>" in written or "olmo" in body["model"].lower()
    )


def _differs_on_llamacpp(body: Body) -> bool:
    # It streams no log-probability for a token that adds no text. To a text completion, 0 asks for them too.
    if body.get("logprobs", False) is not False or "top_logprobs" in body:
        return True
    # Only a plain answer repeats the assistant's turn that ended the request.
    turns = body.get("messages") or body.get("input") or ""
    return isinstance(turns, list) and dig(turns[-1], "role") == "assistant"
