"""Audio through the whole pipeline, to an engine that answers as vLLM does."""

import asyncio
import io
import threading
import wave
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from aiohttp import web

from proxy.endpoints.audio import decoding
from proxy.engines.breaker import Cause, State
from proxy.limits import memory
from proxy.pipeline import uploads
from tests.proxy.endpoints.audio.sounds import form, wav
from tests.support.clock import eventually
from tests.support.configuration import pool
from tests.support.engine import FakeEngine, Received

SEGMENTS = [
    {"start": 0, "end": 1.5, "text": " Fish & chips,\n\nplease."},
    {"start": 1.5, "end": 1.5, "text": " "},
    {"start": 3599.9996, "end": 3723.04, "text": " a --> b"},
]
TEXT = "Fish & chips, please."
# A second costs a thousandth of a GPU-hour.
SECOND = 10**6


class SpeechEngine(FakeEngine):
    def __init__(self):
        super().__init__()
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def _post(self, request):
        if not request.path.startswith("/v1/audio/"):
            return web.Response(status=404)
        parts = await request.multipart()
        fields = {part.name: await part.read() async for part in parts}
        self.received.append(Received(request.path, dict(request.headers), fields))
        await self.may_answer.wait()
        timed = {"duration": 0.01, "segments": SEGMENTS} if fields["response_format"] != b"json" else {}
        return web.json_response({"text": f" {TEXT}", **timed})


@pytest.fixture
async def speech():
    engine = await SpeechEngine().start()
    yield engine
    await engine.stop()


@pytest.fixture
def start(start_gateway, speech):
    async def start(*more, cost="audio_per_minute = 0.06", extra=""):
        upstream = f'upstream "gpu" {{\nbase_url = "{speech.url}"\nmax_active = 4\n}}\n{extra}'
        model = (
            f'model "whisper" {{\npool = "main"\nupstream_model = "tiny"\ncost {{\n{cost}\n}}\n{upstream}\n}}'
        )
        return await start_gateway(pool(), model, *more)

    return start


@pytest.fixture
def quick_decoding(monkeypatch):
    """Starting the decoder is most of a test's time, and the files of these tests need none."""

    async def decode_audio(file, max_seconds, *, whose, on_end):
        return file[44:]

    monkeypatch.setattr(uploads, "decode_audio", decode_audio)


def send(gateway, file, path="/audio/transcriptions", key=None, **fields):
    body, headers = form(file, **{"model": "whisper"} | fields)
    return gateway.post(path, body, headers=headers, key=key)


async def test_the_engine_gets_plain_samples_and_no_field_that_multiplies_its_work(start, speech):
    gateway = await start()
    extra = {"n": "50", "use_beam_search": "true", "vllm_xargs": "{}", "beam_size": "9", "prompt": ""}
    reply = await send(gateway, wav(61, 8000), "/v1/audio/translations", language="en-GB", seed="7", **extra)
    assert reply.json() == {"text": TEXT, "usage": {"type": "duration", "seconds": 61}}
    (received,) = speech.received
    with wave.open(io.BytesIO(received.body.pop("file"))) as sound:
        assert sound.getparams()[:4] == (1, 2, 16_000, 61 * 16_000)
    fields = {
        "model": b"tiny",
        "language": b"en",
        "seed": b"7",
        "response_format": b"json",
        "stream": b"false",
    }
    assert (received.path, received.body) == ("/v1/audio/translations", fields)
    record = await gateway.record()
    assert (record.endpoint, record.audio_ms, record.sequences) == ("translations", 61_000, 3)
    assert (record.cost, record.estimated, memory.account.used) == (61 * SECOND, False, 0)


async def test_every_format_is_written_by_the_gateway_and_billed_alike(start, quick_decoding):
    gateway = await start()
    first, last = "00:00:00{0}000 --> 00:00:01{0}500", "01:00:00{0}000 --> 01:02:03{0}040"
    expected = {
        "text": ("text/plain", f"{TEXT}\n"),
        "srt": ("text/plain", f"1\n{first}\n{TEXT}\n\n2\n{last}\na --> b\n\n".format(",")),
        "vtt": (
            "text/vtt",
            f"WEBVTT\n\n{first}\nFish &amp; chips, please.\n\n{last}\na --&gt; b\n\n".format("."),
        ),
    }
    for name, (kind, text) in expected.items():
        reply = await send(gateway, wav(2), response_format=name)
        assert (reply.headers["content-type"], reply.body.decode()) == (f"{kind}; charset=utf-8", text)
    assert (await send(gateway, wav(2), response_format="verbose_json")).json()["segments"] == SEGMENTS
    streamed = await send(gateway, wav(2), stream="true")
    assert streamed.events[1:] == [{"type": "transcript.text.done", "text": TEXT}, "[DONE]"]
    assert [record.cost for record in await gateway.records()] == [2 * SECOND] * 5


async def test_a_bad_upload_is_told_why_and_costs_nothing(start, speech):
    gateway = await start(
        'limits {\nmax_audio_bytes = 200000\nmax_audio_duration = "5s"\nmax_body_bytes = 999\n}'
    )
    body, headers = form(wav(1), model="whisper")
    cases = [
        (send(gateway, b"%PDF-1.7" * 99), 400, "not audio"),
        (send(gateway, wav(6, 8000), response_format="srt"), 400, "limited to 5 s"),
        (send(gateway, wav(0.05)), 400, "shorter than 0.1 s"),
        (send(gateway, wav(7)), 413, "limited to 200000 bytes"),
        (send(gateway, b""), 400, '"file" is required'),
        (send(gateway, wav(1), model="other"), 404, "does not exist"),
        (send(gateway, wav(1), temperature="nan"), 400, "from 0 to 1"),
        (send(gateway, wav(1), response_format="pdf"), 400, "one of json, text"),
        (send(gateway, wav(1), prompt="a" * 9000), 400, "limited to 8192 bytes"),
        (gateway.post("/v1/audio/transcriptions", {"model": "whisper"}), 400, "multipart/form-data"),
        (gateway.post("/v1/audio/transcriptions", body[:-50], headers=headers), 400, "cut short"),
    ]
    for reply, status, words in cases:
        assert (await reply).status == status and words in reply.error["message"], reply.body
    assert {(record.cost, record.audio_ms) for record in await gateway.records()} == {(0, 0)}
    assert (speech.received, memory.account.used) == ([], 0)


@pytest.mark.parametrize("limit", ["budget", "tpm"])
async def test_a_limit_is_passed_by_one_request_at_most(start, speech, quick_decoding, limit):
    """Each has room for 15 s, and a client that leaves pays all the same."""
    gateway = await start()
    key = await gateway.new_key(tpm=250 if limit == "tpm" else None)
    if limit == "budget":
        await gateway.admin(
            "PUT", "budgets", {"kind": "team", "name": "nlp", "period": "day", "max_cost": 0.015}
        )
    speech.may_answer.clear()
    replies = [send(gateway, wav(10), key=key) for _ in range(4)]
    await eventually(lambda: len(speech.received) + sum(reply.status == 429 for reply in replies) == 4)
    assert len(speech.received) == (2 if limit == "budget" else 1)
    assert {reply.headers["content-type"] for reply in replies if reply.status} == {"application/json"}
    for reply in replies:
        await reply.disconnect()
    assert sum(record.cost for record in await gateway.records()) == 10 * SECOND * len(speech.received)


async def test_a_long_recording_takes_a_slot_for_each_clip_and_stays_in_the_account(
    start, speech, quick_decoding
):
    gateway = await start()
    speech.may_answer.clear()
    long = send(gateway, wav(100))
    await eventually(lambda: speech.received)
    short = send(gateway, wav(1))

    await eventually(lambda: gateway.metric("llmflow_queue_depth") == 1)
    assert 101 * 32_000 < memory.account.used < 102 * 32_000
    speech.may_answer.set()
    assert [(await reply).status for reply in (long, short)] == [200, 200]


async def test_no_clip_is_the_same_in_two_cache_scopes_and_none_sounds_different(
    start, speech, quick_decoding
):
    gateway, original = await start(), wav(31)
    for key in (None, None, await gateway.new_key("chem")):
        await send(gateway, original, key=key)
    mine, again, theirs = (received.body["file"] for received in speech.received)
    assert mine == again and len(mine) == len(original)
    for clip in (slice(44, 29 * 32_000), slice(32_000, 30 * 32_000), slice(-16_000, None)):
        assert mine[clip] != theirs[clip]
    assert {ours ^ theirs for ours, theirs in zip(mine[:9999], original, strict=False)} == {0, 1}


def cache_config(*flags):
    return "".join(
        f'vllm:cache_config_info{{enable_prefix_caching="{flag}",engine="0"}} 1.0\n' for flag in flags
    )


@pytest.mark.parametrize(
    ("metrics", "extra", "status"),
    [
        (cache_config(False), "", 200),
        (cache_config(True), "", 400),
        (cache_config(False, True), "", 400),
        ("", "", 400),
        (cache_config(True), "shared_cache = true", 200),
    ],
)
async def test_text_goes_with_audio_only_where_no_other_scope_can_guess_it(
    start, speech, quick_decoding, metrics, extra, status
):
    speech.metrics = metrics
    gateway = await start(extra=extra)
    for name in ("prompt", "hotwords"):
        reply = await send(gateway, wav(1), **{name: "A patient's name"})
        assert reply.status == status and (status == 200 or reply.error["param"] == name)
    assert len(speech.received) == (2 if status == 200 else 0)
    assert (await send(gateway, wav(1))).status == 200


@pytest.mark.parametrize("leaves", [False, True])
async def test_decoding_that_is_refused_or_given_up_uses_up_its_senders_allowance(start, monkeypatch, leaves):
    gateway, began, may_end = await start(), threading.Event(), threading.Event()

    def finish():
        began.set()
        may_end.wait(10)
        return decoding.decoder.NOT_AUDIO, b""

    run = SimpleNamespace(finish=finish, stop=may_end.set, seconds=30)
    monkeypatch.setattr(decoding, "_Run", lambda *arguments: run)
    reply = send(gateway, wav(1))
    await eventually(began.is_set)
    if leaves:
        await reply.disconnect()
    else:
        may_end.set()
        await reply
    assert (await send(gateway, wav(1))).error["code"] == "too_many_refusals"


@pytest.mark.long
async def test_a_speech_server_that_hangs_leaves_service_until_it_transcribes_again(start, speech):
    health = 'health {\ninterval = "50ms"\nstall_timeout = "1s"\n}'
    gateway = await start(health)
    (server,) = gateway.gateway.cluster.servers.values()
    speech.may_answer.clear()
    server.health.start_probe("tiny")
    await eventually(lambda: server.breaker.cause is Cause.STALLED)
    speech.may_answer.set()
    await eventually(lambda: server.breaker.state is State.CLOSED)


async def test_a_default_price_is_an_estimate_and_can_be_corrected(start, quick_decoding):
    gateway = await start(cost="")
    await send(gateway, wav(6))
    record = await gateway.record()
    assert (record.cost, record.estimated) == (100_000, True)
    days = {"from": str(record.day), "to": str(record.day + timedelta(days=1))}
    terms = {"kind": "team", "name": "nlp", "model": "whisper", "reason": "Measured", **days}
    await gateway.admin("POST", "adjustments/reprice", terms | {"audio_per_minute": 0.06})
    (row,) = (await gateway.admin("GET", f"spend?group_by=team&{urlencode(days)}")).json()["data"]
    assert (row["gpu_hours"], row["audio_seconds"]) == (0.006, 6)
