"""What one server adds to the capacity of a pool that sets none. See docs/explanation/fair-share.md."""

import asyncio
import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from proxy.engines.catalogue import ServerEntry
from proxy.engines.client import EngineClient
from proxy.engines.facts import ServerFacts
from proxy.engines.work_probes import MAX_METRICS_BYTES

# For a server that does not publish its slots, and has no `max_active`. Too many would queue inside the
# engine, out of turn. So vLLM gets a quarter of its smallest default on a GPU, and llama.cpp its default.
ASSUMED_SLOTS, ASSUMED_LLAMACPP_SLOTS = 64, 4
# The steps in which a server's capacity can cross its whole range.
STEPS = 10

_CACHE_CONFIG = re.compile(rb"^vllm:cache_config_info\{(.*)\}", re.M)
_WHOLE_LABEL = re.compile(rb'(\w+)="(\d{1,15})"')


class LongRequest(NamedTuple):
    """One organisation's."""

    share: Fraction
    # Prompt and answer. None if it has lately sent too few to tell.
    tokens: int | None


class ServerCapacity:
    def __init__(self, entry: ServerEntry) -> None:
        self.entry, self.facts = entry, ServerFacts(base_url=entry.base_url)
        # False in a pool that sets its `capacity`.
        self.counts = True
        self.kv_tokens: int | None = None
        # None until the pool's records have been read.
        self.long_requests: Sequence[LongRequest] | None = None
        # Where it stands on its way to what the KV cache holds.
        self._reached: int | None = None

    @property
    def limit(self) -> int:
        """The most that it is sent at once."""
        if known := self.entry.max_active or self.facts.slots:
            return known
        engine = self.facts.engine or self.entry.engine
        if engine != "vllm" and not self.facts.models:
            return 1
        return ASSUMED_LLAMACPP_SLOTS if engine == "llamacpp" else ASSUMED_SLOTS

    @property
    def slots(self) -> int | None:
        if not self.counts:
            return None
        if self.kv_tokens:
            return min(self._reached or self._fitting(self.kv_tokens), self.limit)
        return min(self.limit, self.facts.slots or self.limit)

    @property
    def reason(self) -> str:
        """How `slots` was reached, for people."""
        if not (slots := self.slots):
            return ""
        if slots == self.facts.slots:
            return "the slots that it reports"
        if self.entry.max_active:
            limit = f"its max_active of {self.limit}"
        elif self.limit == 1:
            return "it has not yet said what it is"
        else:
            limit = f"the {self.limit} assumed without max_active"
        if not self.kv_tokens:
            return limit
        cache, fitting = f"its KV cache of {self.kv_tokens:,} tokens", self._fitting(self.kv_tokens)
        if slots == fitting == self.limit:
            return f"{limit}, not lowered by {cache}"
        held = f"{cache} holds {fitting} of the recent long requests, within {limit}"
        return held if slots == fitting else f"{'rising' if slots < fitting else 'falling'}, since {held}"

    def step(self, long_requests: Sequence[LongRequest]) -> None:
        """Moves towards what the KV cache holds. A first measurement has nothing to move from."""
        before = None if self.long_requests is None else self.slots
        self.long_requests, self._reached = long_requests, None
        if before and self.kv_tokens:
            most = math.ceil(self.limit / STEPS)
            self._reached = max(before - most, min(self._fitting(self.kv_tokens), before + most))

    def _fitting(self, kv_tokens: int) -> int:
        """Each organisation decides over its own share only, so none can take more than that from others."""
        if not (requests := self.long_requests):
            return self.limit
        context = max(filter(None, self.facts.models.values()), default=kv_tokens)
        limit = Fraction(self.limit)
        fitting = sum(
            share * (min(limit, Fraction(kv_tokens, min(tokens, context))) if tokens else limit)
            for share, tokens in requests
        )
        return max(1, fitting // sum(share for share, _ in requests))


async def read_kv_tokens(client: EngineClient, key: str | None, timeout: float) -> int | None:
    """The size of vLLM's KV cache, over all its data-parallel engines. None if it does not say."""
    try:
        async with asyncio.timeout(timeout):
            _, page = await client.fetch("/metrics", key, max_bytes=MAX_METRICS_BYTES)
    except OSError:
        return None
    by_engine = {}
    for line in _CACHE_CONFIG.findall(page):
        labels = {name.decode(): int(value) for name, value in _WHOLE_LABEL.findall(line)}
        in_blocks = labels.get("num_gpu_blocks", 0) * labels.get("block_size", 0)
        by_engine[labels.get("engine")] = labels.get("kv_cache_size_tokens", in_blocks)
    return sum(by_engine.values()) or None
