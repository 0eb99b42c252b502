"""The official SDK, through `serve`, to a real whisper.cpp server. The speech is espeak-ng's."""

import contextlib
import io
import re
import shutil
import subprocess
import wave

import openai
import psutil
import pytest

from llmflow.core.config import load
from llmflow.core.config.schema import Limits
from llmflow.core.config.secret_checks import secret_problems
from proxy.engines.client import EngineClient
from proxy.engines.work_probes import Verdict, probe_work
from tests.proxy.endpoints.audio.sounds import converted
from tests.support.configuration import pool
from tests.support.serve import manage

pytestmark = pytest.mark.long

SAID = "Good morning. The weather is very nice today."


@pytest.fixture
def speech(tmp_path):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed: apt-get install espeak-ng")
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", tmp_path / "said.wav", SAID], check=True)
    return (tmp_path / "said.wav").read_bytes()


def test_speech_is_transcribed_in_each_format_and_each_is_billed(serve, whisper_server, speech):
    upstream = f'upstream "cpu" {{ base_url = "{whisper_server}" }}'
    model = f'model "whisper" {{\npool = "main"\ncost {{ audio_per_minute = 0.06 }}\n{upstream}\n}}'
    served = serve(pool(capacity=1), model, "limits { max_audio_bytes = 1000000 }")
    client = openai.OpenAI(base_url=served.url, api_key=served.new_key(), max_retries=0)
    with wave.open(io.BytesIO(speech)) as sound:
        seconds = sound.getnframes() / sound.getframerate()

    def transcribe(file=speech, language="en", **fields):
        return client.audio.transcriptions.create(model="whisper", file=file, language=language, **fields)

    for fields, status, words in (
        ({"file": b"These are my notes."}, 400, "not audio"),
        ({"file": speech * 9}, 413, "limited to 1000000 bytes"),
        ({"language": "xx"}, 400, "does not know that language"),
    ):
        with pytest.raises(openai.APIStatusError, match=words) as refusal:
            transcribe(**fields)
        assert refusal.value.status_code == status
    with pytest.raises(openai.BadRequestError, match="is a transcription model"):
        client.chat.completions.create(model="whisper", messages=[{"role": "user", "content": "Hi"}])

    # whisper.cpp cannot read this format by itself.
    plain = transcribe(converted(speech, "webm", "libopus"))
    assert "Good morning" in plain.text and plain.usage.seconds == int(seconds) + 1
    assert "Good morning" in transcribe(response_format="text")
    assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\nGood morning", transcribe(response_format="srt"))
    assert re.match(r"WEBVTT\n\n00:00:00\.000 --> \S+\nGood morning", transcribe(response_format="vtt"))
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    assert verbose.duration == pytest.approx(seconds, abs=0.01)
    assert [word.word for word in verbose.words] == verbose.text.split()
    translated = client.audio.translations.create(
        model="whisper", file=speech, response_format="verbose_json", extra_body={"language": "en"}
    )
    assert (translated.task, "Good morning" in translated.text) == ("translate", True)

    assert not any("libavformat" in part.path for part in psutil.Process(served.process.pid).memory_maps())
    assert served.stop() == 0
    (row,) = served.export("model")
    assert (row["requests"], row["estimated_requests"]) == ("6", "0")
    assert float(row["audio_seconds"]) == pytest.approx(6 * seconds, abs=0.05)
    assert float(row["gpu_hours"]) == pytest.approx(float(row["audio_seconds"]) / 1000)
    assert "morning" not in served.log.read_text()


async def test_the_breakers_probe_works_on_it(whisper_server):
    with contextlib.closing(EngineClient(whisper_server, Limits())) as client:
        assert await probe_work(client, None, "whisper") is Verdict.WORKING


def test_init_and_doctor_know_the_server(tmp_path, whisper_server):
    assert manage("init", "--upstream", whisper_server, cwd=tmp_path).returncode == 0
    loaded = load(tmp_path / "gateway.hcl", secret_problems)
    assert (loaded.models["whisper"].engine, loaded.pools["main"].capacity) == ("whispercpp", 1)
    said = manage("doctor", cwd=tmp_path).stdout
    assert "takes audio at /inference" in said and "it transcribes a second of silence" in said
