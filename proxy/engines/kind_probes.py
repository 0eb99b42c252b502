"""Finds out which kinds of model a server serves. The gateway and `doctor` both use this."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Any

from proxy.engines.client import EngineClient
from proxy.engines.facts import ServerFacts, dig
from proxy.engines.kinds import LLAMACPP, VLLM, WHISPERCPP

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 60
# Each kind's usual endpoint. Of several kinds that vLLM serves, the model is made for the first.
PATHS = {
    "chat": "/v1/chat/completions",
    "embedding": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "transcription": "/v1/audio/transcriptions",
}

# The main one comes first. Empty if they cannot be told.
Kinds = tuple[str, ...]


class KindSurvey:
    """One server's kinds. They outlast an outage, and are found again once it is over."""

    def __init__(self, client: EngineClient, on_change: Callable[[], None]) -> None:
        self._client, self._on_change = client, on_change
        # None until it has been probed.
        self.found: Kinds | None = None
        self._probing: asyncio.Task[None] | None = None

    def start(self, key: str | None, facts: ServerFacts) -> None:
        """Does nothing while a probe runs or its finding stands."""
        self._probing = self._probing or asyncio.create_task(self._probe(key, facts))

    def expire(self) -> None:
        if self._probing:
            self._probing.cancel()
        self._probing = None

    async def _probe(self, key: str | None, facts: ServerFacts) -> None:
        try:
            kinds = await probe_kinds(self._client, key, facts)
        except OSError as error:
            reason = str(error) or "no answer"
            logger.warning("%s could not be probed, and will be again: %s", facts.base_url, reason)
            self._probing = None
            return
        if kinds != self.found:
            self.found = kinds
            self._on_change()


def kinds_of_all(findings: Iterable[Kinds | None]) -> Kinds:
    """What a model with these servers may be called for. One whose kinds cannot be told may serve any."""
    probed = [kinds for kinds in findings if kinds is not None]
    return tuple(dict.fromkeys(kind for kinds in probed for kind in kinds)) if all(probed) else ()


async def probe_kinds(client: EngineClient, key: str | None, facts: ServerFacts) -> Kinds:
    """Generates one token at most. Raises `OSError` if the server fails or takes too long."""
    async with asyncio.timeout(TIMEOUT_SECONDS):
        if facts.engine == VLLM.name:
            return await _probe_vllm(client, key)
        # A probe would make llama.cpp's router load a model, and each of them may be of another kind.
        if facts.engine == LLAMACPP.name and len(facts.models) == 1:
            return await _probe_llamacpp(client, key)
    return ("transcription",) if facts.engine == WHISPERCPP.name else ()


async def _probe_vllm(client: EngineClient, key: str | None) -> Kinds:
    """It has only the routes that its model serves, and none of them takes a GET."""
    statuses = {kind: (await _ask(client, key, path))[0] for kind, path in PATHS.items()}
    # An older one has every route. Any other status is a proxy's.
    if set(statuses.values()) != {404, 405}:
        return ()
    served = tuple(kind for kind, status in statuses.items() if status == 405)
    # No model both generates and pools, so these routes are there whatever the model.
    return () if {"chat", "embedding"}.issubset(served) else served


async def _probe_llamacpp(client: EngineClient, key: str | None) -> Kinds:
    """It looks at its flags before it looks at the body, and takes a chat whatever its model."""
    chat, embedding, rerank = [
        (await _ask(client, key, PATHS[kind], {}))[0] for kind in ("chat", "embedding", "rerank")
    ]
    if chat != 400 or not {embedding, rerank} <= {400, 501}:
        return ()
    if embedding == rerank == 501:
        return ("chat",)
    trial = {"prompt": "Hi", "max_tokens": 1, "cache_prompt": False}
    _, answer = await _ask(client, key, "/v1/completions", trial)
    generating = () if "does not logits" in str(dig(answer, "error", "message")) else ("chat",)
    # With --reranking it also takes inputs to embed, and answers with numbers that mean nothing.
    return ("rerank", *generating) if rerank == 400 else (*generating, "embedding")


async def _ask(client: EngineClient, key: str | None, path: str, body: object = None) -> tuple[int, Any]:
    status, answer = await client.ask(path, key, body)
    if status in (401, 403, 408, 429, 502, 503, 504):
        raise ConnectionError(f"{path} answered {status}")
    return status, answer
