"""Finds out whether a server keeps cache scopes apart, by trying. The gateway and `doctor` both use this."""

import asyncio
import enum
import re
import secrets
from collections.abc import Callable
from typing import Any

from proxy.engines.client import EngineClient
from proxy.engines.facts import ServerFacts, dig
from proxy.engines.kinds import isolating_fields
from proxy.engines.work_probes import MAX_METRICS_BYTES

TIMEOUT_SECONDS = 60
# A prompt must fill several blocks of vLLM's cache, which keeps only whole ones. The random words are
# that many tokens beyond what a chat template puts first, which any two prompts share.
PROMPT_WORDS = 48
USUAL_CONTEXT = 8192
_WORDS = ("red", "green", "blue", "gold", "one", "two", "six", "ten")


class Cache(enum.Enum):
    ISOLATED = "isolated"
    SHARED = "shared"
    # The server does not serve the endpoint, caches nothing, or does not say what it cached.
    UNKNOWN = "unknown"
    # It refused a chat, so it is not expected to report cached tokens for one.
    UNSERVED = "unserved"


# By the endpoint's name.
CacheFindings = dict[str, Cache]

# For each endpoint that generates: its path, and its fields for a prompt.
_GENERATING: dict[str, tuple[str, Callable[[str], dict[str, Any]]]] = {
    "chat": ("/v1/chat/completions", lambda text: {"messages": _chat(text), "max_tokens": 1}),
    "completions": ("/v1/completions", lambda text: {"prompt": text, "max_tokens": 1}),
    "responses": ("/v1/responses", lambda text: {"input": text, "max_output_tokens": 1, "store": False}),
    "messages": ("/v1/messages", lambda text: {"messages": _chat(text), "max_tokens": 1}),
}
# llama.cpp refuses too long an input in these words only where it would not have reused its cache.
_WITHOUT_CACHE = re.compile("too large to process|larger than the max context")
_PREFIX_CACHING = re.compile(rb'^vllm:cache_config_info\{.*\benable_prefix_caching="(\w+)"', re.M)


def probed_endpoints(engine: str | None) -> list[str]:
    # On llama.cpp, Messages always goes as chat: a busy slot could hide a leak from its probe.
    generating = [name for name in _GENERATING if name != "messages" or engine == "vllm"]
    return ["embeddings", "rerank", *generating] if engine == "llamacpp" else generating


async def probe_cache(
    client: EngineClient, key: str | None, facts: ServerFacts, model: str, endpoint: str
) -> Cache:
    """Generates three tokens at most. Raises `OSError` if the server fails or takes too long."""

    async def ask(path: str, fields: dict[str, Any]) -> tuple[int, Any]:
        status, answer = await client.ask(path, key, {"model": model, **fields})
        require_answer(path, status)
        return status, answer

    async def generating(path: str, fields_for: Callable[[str], dict[str, Any]]) -> Cache:
        """Sends a new prompt twice in one scope, and then in another as the gateway would."""
        fields = fields_for(random_prompt())
        own = fields | {"cache_salt": secrets.token_hex(8), "cache_prompt": True}
        answers = [
            await ask(path, body) for body in (own, own, fields | isolating_fields(secrets.token_hex(8)))
        ]
        if endpoint == "chat" and all(status != 200 for status, _ in answers):
            return Cache.UNSERVED
        first, repeat, guess = [_cached_tokens(answer) for _, answer in answers]
        if repeat - first < PROMPT_WORDS // 2:
            return Cache.UNKNOWN
        return Cache.SHARED if guess - first >= PROMPT_WORDS // 2 else Cache.ISOLATED

    async def pooling(path: str, fields: dict[str, Any]) -> Cache:
        """With `--pooling last`, llama.cpp reuses any earlier input. No field stops that or reports it."""
        status, answer = await ask(path, fields)
        if status in (404, 501) or "not OAI compatible" in (message := str(dig(answer, "error", "message"))):
            return Cache.UNKNOWN
        return Cache.ISOLATED if _WITHOUT_CACHE.search(message) else Cache.SHARED

    async with asyncio.timeout(TIMEOUT_SECONDS):
        if endpoint in _GENERATING:
            return await generating(*_GENERATING[endpoint])
        too_long = "a " * ((facts.context_of(model) or USUAL_CONTEXT) + 1)
        if endpoint == "embeddings":
            return await pooling("/v1/embeddings", {"input": too_long})
        return await pooling("/v1/rerank", {"query": "a", "documents": [too_long]})


async def probe_unsalted(client: EngineClient, key: str | None) -> Cache:
    """Text that goes without a salt is safe only on a server that says that it has no prefix cache."""
    async with asyncio.timeout(TIMEOUT_SECONDS):
        status, page = await client.fetch("/metrics", key, max_bytes=MAX_METRICS_BYTES)
    if status in (408, 429, 502, 503, 504):
        raise ConnectionError(f"/metrics answered {status}")
    return Cache.ISOLATED if set(_PREFIX_CACHING.findall(page)) == {b"False"} else Cache.SHARED


def random_prompt() -> str:
    return " ".join(secrets.choice(_WORDS) for _ in range(PROMPT_WORDS))


def require_answer(path: str, status: int) -> None:
    """These statuses say nothing about the cache, so the probe is to be made again."""
    if status in (401, 403, 408, 429, 502, 503, 504):
        raise ConnectionError(f"{path} answered {status}")


def _chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def _cached_tokens(answer: object) -> int:
    spellings = (
        ("prompt_tokens_details", "cached_tokens"),
        ("input_tokens_details", "cached_tokens"),
        ("cache_read_input_tokens",),
    )
    counts = (dig(answer, "usage", *path) for path in spellings)
    return next((count for count in counts if isinstance(count, int)), 0)
