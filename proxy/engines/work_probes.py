"""Finds out whether a server is working, with a request that no client had a hand in."""

import asyncio
import enum
import io
import re
import wave
from typing import Any

import httpx

from proxy.engines import failures
from proxy.engines.client import EngineClient, OwnShortage
from proxy.engines.failures import Fault, UpstreamFailure
from proxy.engines.kinds import WHISPERCPP, WHISPERCPP_PATHS


class Verdict(enum.Enum):
    # It answered, or showed that it is busy with others.
    WORKING = enum.auto()
    FAILING = enum.auto()
    # A 503 that gives no reason, which some servers and proxies also say when they are full.
    NOT_READY = enum.auto()
    SILENT = enum.auto()
    WRONG_MODEL = enum.auto()
    # It takes none of these requests, or the gateway could not send one.
    UNKNOWN = enum.auto()


# A model need serve only one of these, and may refuse the others with any status, even 500.
_REQUESTS: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/embeddings": {"input": "Hi"},
    "/v1/rerank": {"query": "Hi", "documents": ["Hi"]},
}
# The cache's use grows during a long prompt, which the token counts take in only at its end.
_VLLM_PROGRESS = re.compile(rb"^vllm:(?:(?:generation|prompt)_tokens_total|\w+_cache_usage_perc)\b.*", re.M)
MAX_METRICS_BYTES = 8 << 20


async def probe_work(client: EngineClient, key: str | None, model: str) -> Verdict:
    """Generates one token or transcribes silence, and waits for it as long as the caller does."""
    verdict = Verdict.UNKNOWN
    for path in (*_REQUESTS, *WHISPERCPP_PATHS):
        # A server for speech has no routes for text, so it cannot have failed on them.
        if path not in _REQUESTS and verdict is not Verdict.UNKNOWN:
            break
        try:
            status, answer = await _ask(client, key, model, path)
        except OwnShortage:
            return Verdict.UNKNOWN
        except OSError:
            return Verdict.FAILING
        if status == 200 and isinstance(answer, dict) and not answer.get("error"):
            return Verdict.WORKING
        if not isinstance(failure := failures.from_answer(status, answer), UpstreamFailure):
            continue
        if failure.fault is Fault.BUSY:
            return Verdict.WORKING
        if failure.fault is Fault.WRONG_MODEL:
            return Verdict.WRONG_MODEL
        if failure.fault is not Fault.ERROR:
            return Verdict.NOT_READY if status == 503 else Verdict.FAILING
        verdict = Verdict.FAILING
    return verdict


async def _ask(client: EngineClient, key: str | None, model: str, path: str) -> tuple[int, Any]:
    if path in _REQUESTS:
        return await client.ask(path, key, {"model": model, **_REQUESTS[path]})
    return await transcribe_silence(client, key, model, path)


async def transcribe_silence(client: EngineClient, key: str | None, model: str, path: str) -> tuple[int, Any]:
    """A second of it. Returns the status and the answer's JSON."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(32_000))
    fields = {"model": model, "language": "en", "response_format": "json", "max_completion_tokens": "1"}
    form = httpx.Request("POST", path, data=fields, files={"file": ("silence.wav", file)})
    return await client.ask(path, key, form.read(), content_type=form.headers["content-type"])


async def read_progress(
    client: EngineClient, key: str | None, engine: str | None, timeout: float
) -> bytes | None:
    """Something that changes while the engine works for anyone. None if it publishes no such thing.

    Empty if it does not answer: llama.cpp answers only between two steps of its work.
    """
    if engine in (None, WHISPERCPP.name):
        return None
    try:
        async with asyncio.timeout(timeout):
            path = "/metrics" if engine == "vllm" else "/slots"
            status, page = await client.fetch(path, key, max_bytes=MAX_METRICS_BYTES)
    except TimeoutError:
        return b""
    except OSError:
        return None
    if status != 200:
        return None
    return b"".join(_VLLM_PROGRESS.findall(page)) or None if engine == "vllm" else page
