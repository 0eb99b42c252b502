import anthropic
import openai
import pytest

from llmflow.setup import simulated
from llmflow.setup.simulated_answers import REPLY

ASKED = {"model": "simulated", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
async def url(monkeypatch):
    monkeypatch.setattr(simulated, "SECONDS_PER_TOKEN", 0)
    engine = await simulated.start(0)
    yield f"http://127.0.0.1:{engine.addresses[0][1]}"
    await engine.cleanup()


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
