"""whisper.cpp's server, which has none of the other engines' routes."""

import asyncio
import contextlib
import secrets

from llmflow.doctor.findings import Verdict
from proxy.endpoints.answers import read_json
from proxy.endpoints.audio.decoder import BYTES_PER_SECOND
from proxy.endpoints.audio.engine_forms import for_whispercpp, write_form
from proxy.engines.client import MAX_PAGE_BYTES, EngineClient, UpstreamClient
from proxy.engines.facts import dig

TIMEOUT_SECONDS = 60


async def check_transcription(client: EngineClient, key: str | None, path: str) -> tuple[Verdict, str]:
    """Raises `OSError` if the server fails or takes too long."""
    boundary, answer = secrets.token_hex(16), bytearray()
    fields = for_whispercpp({"response_format": "json", "language": "en"}, translates=False)
    form = write_form(fields, bytes(BYTES_PER_SECOND), boundary, None)

    def keep(piece: bytes) -> bool:
        answer.extend(piece)
        return len(answer) > MAX_PAGE_BYTES

    async with asyncio.timeout(TIMEOUT_SECONDS):
        upstream, content_type = UpstreamClient("", client, key), f"multipart/form-data; boundary={boundary}"
        with contextlib.closing(await upstream.post(path, form, 0, "doctor", content_type)) as response:
            await response.wait_for_headers()
            await response.pass_body_to(keep)
    if isinstance(dig(read_json(bytes(answer)), "text"), str):
        return Verdict.OK, "it transcribes a second of silence"
    return Verdict.FAILED, "it cannot transcribe a second of silence; see its log"
