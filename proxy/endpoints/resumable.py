"""Which requests may be paused: those whose every field is known to mean the same to a resumed request."""

from proxy.endpoints.prepared import Body
from proxy.engines.facts import dig
from proxy.engines.kinds import LLAMACPP, VLLM, Engine

_SAFE = frozenset({
    "model", "stream", "stream_options", "timings_per_token", "max_tokens", "cache_prompt",
    "temperature", "top_p", "top_k", "min_p", "logit_bias",
    "user", "metadata", "store", "safety_identifier", "prompt_cache_key",
})  # fmt: skip
_SAFE_BY_ENDPOINT = {
    "chat": _SAFE | {"messages", "tools", "parallel_tool_calls", "reasoning_effort", "chat_template_kwargs"},
    "completions": _SAFE | {"prompt"},
}
# vLLM's text lags its tokens while it looks for a stop string, and its penalties count only new output.
_SAFE_ON_LLAMACPP = frozenset({"stop", "presence_penalty", "frequency_penalty", "repeat_penalty"})
# Many clients send these, though they ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "tool_choice": ("auto", "none"),
    "stop": ([], ""),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
}
_FLAGS = ("echo", "logprobs")
_REPLACES_THE_TEMPLATE = frozenset({"chat_template", "add_generation_prompt", "continue_final_message"})


def engines_that_resume(endpoint: str, body: Body) -> tuple[Engine, ...]:
    """For a body that has been normalised, and has no media."""
    if endpoint not in _SAFE_BY_ENDPOINT or not (
        _is_open_chat(body) if endpoint == "chat" else _is_text(body)
    ):
        return ()
    others = {
        field
        for field in body.keys() - _SAFE_BY_ENDPOINT[endpoint]
        if not (body[field] is False if field in _FLAGS else body[field] in _NEUTRAL.get(field, ()))
    }
    if not others:
        return VLLM, LLAMACPP
    return (LLAMACPP,) if others <= _SAFE_ON_LLAMACPP else ()


def _is_open_chat(body: Body) -> bool:
    """Whether the assistant's turn begins from nothing, under no grammar, which would start again."""
    tools = body.get("tools", [])
    return (
        dig(body["messages"][-1], "role") != "assistant"
        and isinstance(tools, list)
        and not any(dig(tool, "function", "strict") for tool in tools)
        and _REPLACES_THE_TEMPLATE.isdisjoint(body.get("chat_template_kwargs", ()))
    )


def _is_text(body: Body) -> bool:
    prompt = body.get("prompt")
    return isinstance(prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt, str)
