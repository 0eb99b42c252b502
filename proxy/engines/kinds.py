"""How vLLM and llama.cpp differ, as far as the gateway has to care."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Engine:
    honours_priority: bool
    # Without a salt, the only way to keep cache scopes out of each other's cache is to switch it off.
    honours_cache_salt: bool
    # The field of each streamed chunk that holds the counts so far.
    running_counts_field: str
    # Whether `usage` covers one choice, rather than the whole request.
    usage_is_per_choice: bool
    # How /tokenize spells its text and its flag, and whether it takes a conversation instead.
    text_field: str
    special_tokens_field: str
    tokenizes_messages: bool


VLLM = Engine(
    honours_priority=True,
    honours_cache_salt=True,
    running_counts_field="usage",
    usage_is_per_choice=False,
    text_field="prompt",
    special_tokens_field="add_special_tokens",
    tokenizes_messages=True,
)
LLAMACPP = Engine(
    honours_priority=False,
    honours_cache_salt=False,
    running_counts_field="timings",
    usage_is_per_choice=True,
    text_field="content",
    special_tokens_field="add_special",
    tokenizes_messages=False,
)

ENGINES = {"vllm": VLLM, "llamacpp": LLAMACPP}
