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
_EXCEPT_ON = {
    # It streams a call that it cannot parse as a call, where a plain answer has it as text.
    VLLM: ("tools",),
    # It streams no log-probability for a token that adds nothing to the text.
    LLAMACPP: ("logprobs", "top_logprobs"),
}


def send_as_stream(request: PreparedRequest, endpoint: str, engines: Collection[Engine]) -> None:
    """Sets `work.is_gathered`, or leaves the request as it is. It may go to any of `engines`."""
    if endpoint not in _STREAMED_ALIKE or request.work.may_hide_all_output:
        return
    # After this in the prompt, vLLM streams the answer's reasoning as content.
    if VLLM in engines and b"</think>" in request.body:
        return
    body = decode(request.body)
    if body.keys() <= _STREAMED_ALIKE[endpoint] and not any(_differs_on(engine, body) for engine in engines):
        body["stream"] = True
        if endpoint != "responses":
            ask_for_counts(body, request.work)
        # The copy drops the spare room that orjson wrote it in.
        request.body, request.work.is_gathered = bytes(memoryview(encode(body))), True


def _differs_on(engine: Engine, body: Body) -> bool:
    # To a text completion, `logprobs = 0` still asks for those of the chosen tokens.
    if any(body.get(field, False) is not False and body[field] != [] for field in _EXCEPT_ON[engine]):
        return True
    turns = body.get("messages") or body.get("input") or ""
    return engine.echoes_prefill and isinstance(turns, list) and dig(turns[-1], "role") == "assistant"
