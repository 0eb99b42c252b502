"""Asks a running engine what it is and what it serves."""

from dataclasses import dataclass
from typing import Any

import httpx

from llmflow.core.outbound import machine_trust

TIMEOUT_SECONDS = 10


class ProbeError(Exception):
    """The message says what to put right."""


@dataclass(frozen=True)
class EngineFacts:
    base_url: str
    engine: str
    # Each model's name on the engine, and its context length if the engine gives one.
    models: dict[str, int | None]
    # None for vLLM, which does not publish its --max-num-seqs.
    slots: int | None


def engine_client(base_url: str, key: str | None, timeout: float) -> httpx.Client:
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(
        base_url=base_url, headers=headers, timeout=timeout, verify=machine_trust(), trust_env=False
    )


def probe(base_url: str, key: str | None) -> EngineFacts:
    with engine_client(base_url, key, TIMEOUT_SECONDS) as client:
        listed = _get(client, "/v1/models").get("data")
        entries = [entry for entry in listed if _has_name(entry)] if isinstance(listed, list) else []
        if not entries:
            raise ProbeError(f"{base_url} lists no model at /v1/models")
        models = {entry["id"]: _context_length(entry) for entry in entries}
        if entries[0].get("owned_by") != "llamacpp":
            return EngineFacts(base_url, "vllm", models, None)
        # llama.cpp lists its models to anyone, so this is also where a wrong key shows.
        return EngineFacts(base_url, "llamacpp", models, _positive(_get(client, "/props").get("total_slots")))


def _get(client: httpx.Client, path: str) -> dict[str, Any]:
    where = f"{str(client.base_url).rstrip('/')}{path}"
    try:
        response = client.get(path)
    except httpx.HTTPError as error:
        raise ProbeError(f"cannot reach {where} ({error}); is the engine running?") from None
    if response.status_code in (401, 403):
        raise ProbeError(f"{where} refused the key; its key file must hold the engine's --api-key")
    if response.status_code == 503:
        raise ProbeError(f"{where} is not ready; wait until the model has loaded")
    try:
        if response.is_success and isinstance(answer := response.json(), dict):
            return answer
    except ValueError:
        pass
    raise ProbeError(f"{where} answered {response.status_code}, and not as vLLM or llama.cpp would")


def _has_name(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("id"), str) and entry["id"].isprintable()


def _context_length(entry: dict[str, Any]) -> int | None:
    meta = entry.get("meta")
    return _positive(meta.get("n_ctx") if isinstance(meta, dict) else entry.get("max_model_len"))


def _positive(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None
