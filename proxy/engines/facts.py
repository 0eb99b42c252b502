"""Asks a server what it is. The gateway, `init` and `doctor` all use this."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from llmflow.core.config.schema.cluster import MAX_SLOTS, MAX_TOKENS
from proxy.engines.client import EngineClient
from proxy.engines.kinds import WHISPERCPP, WHISPERCPP_PATHS


@dataclass(frozen=True, kw_only=True)
class ServerFacts:
    """Whatever the server does not say is None."""

    base_url: str
    engine: str | None = None
    # What an engine that the gateway does not know calls itself.
    stranger: str | None = None
    version: str | None = None
    # Each model's name on the server, and its context length.
    models: Mapping[str, int | None] = field(default_factory=dict)
    # llama.cpp's further names for its models.
    aliases: frozenset[str] = frozenset()
    # vLLM publishes neither of these.
    slots: int | None = None
    vocabulary_sizes: Mapping[str, int | None] = field(default_factory=dict)
    # llama.cpp makes up a new `media_marker` at each start, which shows a restart that no check saw.
    start_mark: object = None
    # whisper.cpp's one path for transcription and translation.
    audio_path: str | None = None
    # Why the server could not be asked, ending with what to do about it.
    problem: str | None = None
    # False while it cannot be reached or is loading its model.
    answers: bool = True

    @property
    def names(self) -> frozenset[str]:
        return self.aliases.union(self.models)

    def name_of(self, model: str) -> str:
        """llama.cpp serves its one model under any name. In router mode it has several, each in a process."""
        return next(iter(self.models)) if len(self.models) == 1 else model

    def context_of(self, model: str) -> int | None:
        return self.models.get(self.name_of(model))


async def identify(client: EngineClient, key: str | None, timeout: float) -> ServerFacts:
    try:
        async with asyncio.timeout(timeout):
            return await _identify(client, key)
    except OSError as error:
        problem = f"cannot reach {client.base_url} ({str(error) or 'no answer'}); is the engine running?"
        return ServerFacts(base_url=client.base_url, problem=problem, answers=False)


async def _identify(client: EngineClient, key: str | None) -> ServerFacts:
    url = client.base_url
    status, listing = await client.ask("/v1/models", key)
    if status == 404 and (whispercpp := await _identify_whispercpp(client, key)):
        return whispercpp
    entries = listed if isinstance(listed := dig(listing, "data"), list) else []
    named = {entry["id"]: entry for entry in entries if _text(dig(entry, "id"))}
    first: dict[str, Any] = next(iter(named.values()), {})
    problem = _problem(f"{url}/v1/models", status) or (
        None if named else f"{url} lists no model at /v1/models"
    )
    if first.get("owned_by") == "vllm":
        version = _text(dig((await client.ask("/version", key))[1], "version"))
        models = {name: _size(entry.get("max_model_len")) for name, entry in named.items()}
        return ServerFacts(base_url=url, engine="vllm", version=version, models=models)
    if status == 503:
        return ServerFacts(base_url=url, problem=problem, answers=False)
    status, props = await client.ask("/props", key)
    slots = _size(dig(props, "total_slots"), MAX_SLOTS)
    if first.get("owned_by") != "llamacpp" and not slots:
        models = {name: _size(entry.get("max_model_len")) for name, entry in named.items()}
        return ServerFacts(
            base_url=url, stranger=_text(first.get("owned_by")), models=models, problem=problem
        )
    slot_context = _size(dig(props, "default_generation_settings", "n_ctx"))
    return ServerFacts(
        base_url=url,
        engine="llamacpp",
        version=_text(dig(props, "build_info")),
        models={name: _size(dig(entry, "meta", "n_ctx")) or slot_context for name, entry in named.items()},
        aliases=frozenset(alias for entry in named.values() for alias in _texts(entry.get("aliases"))),
        slots=slots,
        vocabulary_sizes={name: _size(dig(entry, "meta", "n_vocab")) for name, entry in named.items()},
        start_mark=dig(props, "media_marker"),
        # llama.cpp lists its models to anyone, so only /props shows a wrong key.
        problem=problem or _problem(f"{url}/props", status),
    )


async def _identify_whispercpp(client: EngineClient, key: str | None) -> ServerFacts | None:
    """It lists no model. A POST would wait for the request that it is running, and these do not."""
    if await client.fetch("/v1/models", key) != (404, b"File Not Found (/v1/models)"):
        return None
    facts = ServerFacts(base_url=client.base_url, engine=WHISPERCPP.name, slots=1)
    for path in WHISPERCPP_PATHS:
        if (await client.fetch(path, key, method="OPTIONS"))[0] == 200:
            return replace(facts, audio_path=path)
    problem = f"{client.base_url} is whisper.cpp with an unknown --inference-path; leave that flag out"
    return replace(facts, problem=problem)


def dig(answer: object, *path: str) -> Any:
    """A value from nested JSON objects; None if the path leads nowhere."""
    for name in path:
        answer = answer.get(name) if isinstance(answer, dict) else None
    return answer


def _problem(url: str, status: int) -> str | None:
    if status in (401, 403):
        return f"{url} refused the key; its key file must hold the engine's --api-key"
    if status == 503:
        return f"{url} is not ready; wait until the model has loaded"
    return None if status == 200 else f"{url} answered {status}, and not as vLLM or llama.cpp would"


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value.isprintable() else None


def _texts(value: object) -> list[str]:
    return list(filter(_text, value)) if isinstance(value, list) else []


def _size(value: object, most: int = MAX_TOKENS) -> int | None:
    return value if type(value) is int and 0 < value <= most else None
