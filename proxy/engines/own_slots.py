"""Lets a request reuse its own scope's prompt on llama.cpp, which has no salt, by naming its slot.

The pool's scheduler knows whose prompt each slot should hold. This asks the server whether that is so.
"""

import asyncio
import hashlib
import secrets
from typing import Any

from proxy.engines.cache_probes import PROMPT_WORDS, TIMEOUT_SECONDS, Cache, random_prompt, require_answer
from proxy.engines.client import EngineClient
from proxy.engines.facts import ServerFacts, dig

# /slots shows the sampling settings of each slot's last request. This one does nothing without `mirostat`, so
# it can say whose request that was. Only a slot that holds no other scope's prompt may be given a mark.
MARK_FIELD = "mirostat_tau"
MIROSTAT_FIELDS = frozenset({"mirostat", MARK_FIELD})
# It answers only between two steps of its work, for which the request would have to wait in any case.
CHECK_SECONDS = 10
# Other requests can push the probe's prompt out of the server's memory, and so hide a leak from one round.
PROBE_ROUNDS = 2

FINDINGS = {
    Cache.ISOLATED: "each cache scope can reuse its own cache",
    Cache.SHARED: "it computes every prompt anew, since it fills slots with anyone's; set --cache-ram 0",
    Cache.UNKNOWN: (
        "it computes every prompt anew, since it does not show whose a slot is; "
        "use a current llama.cpp with one model, and without --no-slots or --mirostat"
    ),
}


def mark_of(salt: str) -> int:
    """The server keeps it in a float, which holds 24 bits exactly."""
    return int.from_bytes(hashlib.sha256(salt.encode()).digest()[:3])


async def holds_own_prompt(
    client: EngineClient, key: str | None, facts: ServerFacts, slot: int, mark: int
) -> bool:
    """False after a restart, and after any request that did not come through the pool's scheduler."""
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            _, props = await client.ask("/props", key)
            _, slots = await client.ask("/slots", key)
    except OSError:
        return False
    # Another start may be another version, or have other flags, than the one that was probed.
    if dig(props, "media_marker") != facts.start_mark or not isinstance(slots, list):
        return False
    return any(dig(shown, "id") == slot and dig(shown, "params", MARK_FIELD) == mark for shown in slots)


async def clear_slot(client: EngineClient, key: str | None, slot: int) -> bool:
    """Says whether a prompt of the gateway's own has replaced what the slot held.

    A client's prompt cannot be trusted to: one that is empty or too long leaves the slot as it was, and
    still puts its mark on it.
    """
    fields = {"prompt": "a", "n_predict": 1, "id_slot": slot, "cache_prompt": False}
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            _, answer = await client.ask("/completion", key, fields)
    except OSError:
        return False
    return dig(answer, "id_slot") == slot and bool(dig(answer, "tokens_evaluated"))


async def probe_own_slots(client: EngineClient, key: str | None, facts: ServerFacts) -> Cache:
    """ISOLATED if a request that names a slot can reuse nothing but what that slot holds.

    Later versions fill even a named slot from the prompts that they keep in memory, unless --cache-ram is 0.
    Generates five tokens at most. Raises `OSError` if the server fails or takes too long.
    """
    if not (facts.slots and facts.start_mark):
        return Cache.UNKNOWN
    mark = mark_of(secrets.token_hex())

    async def ask(prompt: str, slot: int, *, may_reuse: bool = True) -> Any:
        fields = {"prompt": prompt, "n_predict": 1, "id_slot": slot, "cache_prompt": may_reuse}
        status, answer = await client.ask("/completion", key, fields | {MARK_FIELD: mark})
        require_answer("/completion", status)
        settings = dig(answer, "generation_settings")
        is_as_asked = dig(answer, "id_slot") == slot and dig(settings, MARK_FIELD) == mark
        return dig(answer, "timings", "cache_n") if is_as_asked and dig(settings, "mirostat") == 0 else None

    async with asyncio.timeout(TIMEOUT_SECONDS):
        status, slots = await client.ask("/slots", key)
        require_answer("/slots", status)
        if not isinstance(slots, list):
            return Cache.UNKNOWN
        # In a busy one it would wait for the answer to end.
        slot = next((number for number, shown in enumerate(slots) if not dig(shown, "is_processing")), 0)
        prompts = [f"{first} {random_prompt()}" for first in ("Red", "Blue")]
        if await ask(prompts[0], slot, may_reuse=False) is None:
            return Cache.UNKNOWN
        # Each pushes the other out of the slot, and into the server's memory.
        counts = [await ask(prompts[turn % 2], slot) for turn in range(1, 2 * PROBE_ROUNDS + 1)]
    if not all(isinstance(count, int) for count in counts):
        return Cache.UNKNOWN
    return Cache.SHARED if max(counts) >= PROMPT_WORDS // 2 else Cache.ISOLATED
