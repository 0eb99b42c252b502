"""Asks llama.cpp what a grammar may not demand of a model."""

import asyncio
from dataclasses import dataclass
from typing import Any

from proxy.engines.cache_probes import TIMEOUT_SECONDS
from proxy.engines.client import EngineClient
from proxy.engines.facts import dig

# Some vocabularies lack a token for some of these.
RARE_CHARACTERS = frozenset({*range(1, 32), 127} - set(b"\t\n\r"))


@dataclass(frozen=True)
class Vocabulary:
    # The tokens that end generation: each one's text, by its ID.
    endings: dict[int, str]
    # Code points that no token spells.
    missing: frozenset[int]


async def probe_vocabulary(client: EngineClient, key: str | None, model: str) -> Vocabulary:
    """Generates one token. Raises `OSError` if the server fails or takes too long."""

    async def ask(path: str, kind: type, *where: str, **fields: Any) -> Any:
        status, answer = await client.ask(path, key, {"model": model, **fields})
        if not isinstance(found := dig(answer, *where), kind):
            raise ConnectionError(f"{path} answered {status}, with no {where[-1]}")
        return found

    async with asyncio.timeout(TIMEOUT_SECONDS):
        # To ignore the end of generation, the server bans each token that would cause it, and lists them.
        asked = {"prompt": "a", "n_predict": 1, "ignore_eos": True, "cache_prompt": False}
        bans = await ask("/completion", list, "generation_settings", "logit_bias", **asked)
        ids = [token for ban in bans if type(token := dig(ban, "token")) is int]
        endings = {token: await ask("/detokenize", str, "content", tokens=[token]) for token in ids}
        tokens = await ask("/tokenize", list, "tokens", content="".join(map(chr, RARE_CHARACTERS)))
        spelt = await ask("/detokenize", str, "content", tokens=tokens)
    return Vocabulary(endings, RARE_CHARACTERS.difference(map(ord, spelt)))
