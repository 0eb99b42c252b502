"""whisper.cpp's server, which has none of the other engines' routes."""

import asyncio

from llmflow.doctor.findings import Verdict
from proxy.engines.client import EngineClient
from proxy.engines.facts import dig
from proxy.engines.work_probes import transcribe_silence

TIMEOUT_SECONDS = 60


async def check_transcription(client: EngineClient, key: str | None, path: str) -> tuple[Verdict, str]:
    """Raises `OSError` if the server fails or takes too long."""
    async with asyncio.timeout(TIMEOUT_SECONDS):
        _, answer = await transcribe_silence(client, key, "whisper", path)
    if isinstance(dig(answer, "text"), str):
        return Verdict.OK, "it transcribes a second of silence"
    return Verdict.FAILED, "it cannot transcribe a second of silence; see its log"
