import asyncio

import anthropic
import httpx
import openai
import pytest

from llmflow.setup import simulated
from llmflow.setup.simulated_answers import REPLY
from tests.support.clock import eventually

ASKED = {"model": "simulated", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
async def url(monkeypatch):
    monkeypatch.setattr(simulated, "SECONDS_PER_TOKEN", 0)
    engine = await simulated.start(0)
    yield f"http://127.0.0.1:{engine.sockets[0].getsockname()[1]}"
    engine.close()


@pytest.fixture
async def client(url):
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
        yield client


async def test_openais_sdk_reads_chat_and_responses_plain_and_streamed(url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="any") as client:
        plain = await client.chat.completions.create(**ASKED, max_tokens=2)
        async with client.chat.completions.stream(**ASKED) as stream:
            streamed = await stream.get_final_completion()
        response = await client.responses.create(model="simulated", input="Hello", max_output_tokens=2)
        async with client.responses.stream(model="simulated", input="Hello") as stream:
            streamed_response = await stream.get_final_response()
    assert plain.choices[0].message.content == response.output_text == "This answer "
    assert streamed.choices[0].message.content == streamed_response.output_text == f"{REPLY} "


async def test_anthropics_sdk_reads_messages_plain_and_streamed(url):
    async with anthropic.AsyncAnthropic(base_url=url, api_key="any") as client:
        plain = await client.messages.create(**ASKED, max_tokens=2)
        async with client.messages.stream(**ASKED, max_tokens=2) as stream:
            streamed = await stream.get_final_message()
    for message in (plain, streamed):
        assert (message.content[0].text, message.stop_reason) == ("This answer ", "max_tokens")
        assert message.usage.output_tokens == 2


async def test_it_lists_its_model_and_embeds_each_input(client):
    assert (await client.get("/health")).is_success
    assert [model["id"] for model in (await client.get("/v1/models")).json()["data"]] == ["simulated"]
    embedded = (await client.post("/v1/embeddings", json={"input": ["a", "b", "a"]})).json()["data"]
    assert embedded[0]["embedding"] == embedded[2]["embedding"] != embedded[1]["embedding"]


async def test_a_stream_begins_before_it_is_finished_and_stops_when_its_client_leaves(client, monkeypatch):
    monkeypatch.setattr(simulated, "SECONDS_PER_TOKEN", 3600)
    before = asyncio.all_tasks()
    async with client.stream("POST", "/v1/chat/completions", json=ASKED | {"stream": True}) as response:
        assert response.headers["content-type"] == "text/event-stream"
        (answering,) = asyncio.all_tasks() - before
    await eventually(answering.cancelled)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/props", b"", 404),
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/embeddings", b'{"input": []}', 400),
        ("/v1/completions", bytes(101), 413),
    ],
)
async def test_a_request_that_it_cannot_answer_is_refused(client, monkeypatch, path, body, status):
    monkeypatch.setattr(simulated, "MAX_BODY_BYTES", 100)
    response = await client.post(path, content=body)
    assert (response.status_code, response.json()["error"]["code"]) == (status, status)
