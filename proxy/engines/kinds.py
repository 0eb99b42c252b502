"""How the engines differ, as far as the gateway has to care."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Engine:
    name: str
    # The endpoints on which some versions or flags are known to share the cache between scopes.
    needs_probe: tuple[str, ...]
    crashes_on_bad_grammar: bool
    # Whether a plain chat answer begins with the assistant's turn that ended the request.
    echoes_prefill: bool
    # The field of each streamed chunk that holds the counts so far.
    running_counts_field: str
    # Whether `usage` covers one choice, rather than the whole request.
    usage_is_per_choice: bool
    # How /tokenize spells its text and its flag, and whether it takes a conversation instead.
    text_field: str
    special_tokens_field: str
    tokenizes_messages: bool


VLLM = Engine(
    name="vllm",
    needs_probe=("messages",),
    crashes_on_bad_grammar=False,
    echoes_prefill=False,
    running_counts_field="usage",
    usage_is_per_choice=False,
    text_field="prompt",
    special_tokens_field="add_special_tokens",
    tokenizes_messages=True,
)
LLAMACPP = Engine(
    name="llamacpp",
    needs_probe=("embeddings", "rerank"),
    crashes_on_bad_grammar=True,
    echoes_prefill=True,
    running_counts_field="timings",
    usage_is_per_choice=True,
    text_field="content",
    special_tokens_field="add_special",
    tokenizes_messages=False,
)
# It serves only audio, to which none of these differences applies.
WHISPERCPP = replace(VLLM, name="whispercpp", needs_probe=())
# It has one path for all its work. The first is its default, and the second the usual --inference-path.
WHISPERCPP_PATHS = ("/inference", "/v1/audio/transcriptions")

ENGINES = {engine.name: engine for engine in (VLLM, LLAMACPP, WHISPERCPP)}


def isolating_fields(salt: str) -> dict[str, str | bool]:
    """vLLM's salt and llama.cpp's switch. Each ignores the other's, so mistaking one leaks nothing."""
    return {"cache_salt": salt, "cache_prompt": False}
