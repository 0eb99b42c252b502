"""The kinds of real servers, as the gateway finds them, and fallbacks from one real server to another."""

import contextlib
import subprocess

import httpx
import openai
import pytest

from tests.e2e.test_whisper import speech  # noqa: F401 - a fixture.
from tests.support.configuration import model, pool
from tests.support.gateway import CHAT
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.real import INSTALLED, SCRIPTS

pytestmark = pytest.mark.long

ONE_TOKEN = CHAT | {"max_tokens": 1}
PAIR = {"query": "a", "documents": ["b"]}


@contextlib.contextmanager
def llama(folder, file, *flags):
    """Without the flags of tests/real/llama-server, which cannot be taken back."""
    port = free_port()
    command = [INSTALLED / "llama/bin/llama-server", "-m", file, "--alias", "smollm2", "--offline", "--no-ui"]
    command += ["--host", "127.0.0.1", "--port", port, "-c", 512, "-np", 1, "-t", 1, *flags]
    with running(command, log := folder / f"{port}.log") as process:
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/health"), process, log, 90)
        yield f"http://127.0.0.1:{port}"


def client_of(served):
    return openai.OpenAI(base_url=served.url, api_key=served.new_key(), max_retries=0)


def wait_for_kinds(served, client):
    def found():
        kinds = {entry.id: entry.kinds for entry in client.models.list()}
        return all(kinds.values()) and kinds

    return wait_until(found, served.process, served.log, 120)


def post(client, path, name, body):
    headers = {"authorization": f"Bearer {client.api_key}"}
    url = client.base_url.join(f"/v1/{path}")
    return httpx.post(str(url), json=body | {"model": name}, headers=headers, timeout=120, trust_env=False)


def test_each_llama_server_serves_what_it_can_and_refuses_the_rest_by_name(serve, llama_server, tmp_path):
    decoder, encoder = INSTALLED / "smollm2.gguf", tmp_path / "encoder.gguf"
    subprocess.run([INSTALLED / "gguf/bin/python", SCRIPTS / "make_encoder.py", encoder], check=True)
    with (
        llama(tmp_path, decoder) as plain,
        llama(tmp_path, encoder, "--embeddings", "--pooling", "mean") as embedder,
        llama(tmp_path, encoder, "--reranking") as ranker,
    ):
        urls = {"both": llama_server, "plain": plain, "embed": embedder, "rank": ranker}
        models = [model(url, name=name, engine="llamacpp") for name, url in urls.items()]
        served = serve(pool(extra="pause_streams = false"), *models)
        client = client_of(served)
        assert wait_for_kinds(served, client) == {
            "both": ["chat", "embedding"],
            "plain": ["chat"],
            "embed": ["embedding"],
            "rank": ["rerank"],
        }
        calls = {"chat/completions": ONE_TOKEN, "embeddings": {"input": "a"}, "rerank": PAIR}
        replies = {
            (name, path): post(client, path, name, body) for name in urls for path, body in calls.items()
        }
    assert {call for call, reply in replies.items() if reply.is_success} == {
        ("both", "chat/completions"),
        ("both", "embeddings"),
        ("plain", "chat/completions"),
        ("embed", "embeddings"),
        ("rank", "rerank"),
    }
    for reply in (reply for reply in replies.values() if not reply.is_success):
        assert "model: call it at /v1/" in reply.text and "x-llmflow-queue-ms" not in reply.headers


def test_chat_and_audio_fall_back_to_real_servers(serve, llama_server, whisper_server, speech):  # noqa: F811
    dead = f"http://127.0.0.1:{free_port()}"
    served = serve(
        pool(extra="pause_streams = false"),
        model(dead, extra='kind = "chat"\nfallbacks = ["whisper", "small"]'),
        model(dead, name="ears", extra='kind = "transcription"\nfallbacks = ["small", "whisper"]'),
        model(llama_server, name="small", engine=None),
        model(whisper_server, name="whisper", engine=None),
    )
    client = client_of(served)
    assert wait_for_kinds(served, client)["whisper"] == ["transcription"]
    assert {chunk.model for chunk in client.chat.completions.create(**ONE_TOKEN, stream=True)} == {"small"}
    with client.responses.stream(model="chat", input="Hi", max_output_tokens=2) as events:
        assert next(iter(events)).response.model == "small"
    heard = client.audio.transcriptions.with_raw_response.create(model="ears", file=speech, language="en")
    assert heard.headers["x-llmflow-fallback"] == "whisper" and "Good morning" in heard.parse().text
