import asyncio

import anthropic
import httpx2
import openai
import pytest

from tests.proxy.endpoints.samples import body_for
from tests.support.configuration import model, pool
from tests.support.engine import capture, in_turn, stream

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ANSWER = "Hello from a scripted model."


@pytest.fixture
async def gateway(start_gateway, engine):
    limits = 'cache_isolation = "none"\nlimits { heartbeat = "10ms" }'
    return await start_gateway(limits, pool(), model(engine.url))


def client_that_gets(sdk, body):
    answer = httpx2.Response(200, content=body, headers={"content-type": "text/event-stream"})
    return sdk(api_key="key", http_client=httpx2.Client(transport=httpx2.MockTransport(lambda _: answer)))


def final_response(body):
    with client_that_gets(openai.OpenAI, body).responses.stream(model="chat", input="Hi") as events:
        return events.get_final_response()


def cut(name, events):
    parts = [event + b"\n\n" for event in capture(name)[1].split(b"\n\n") if event]
    return b"".join(parts[:events]), b"".join(parts[events:])


async def after_a_silence(gateway, path, silence, beat):
    reply = gateway.post(path, body_for(path, stream=True))
    await reply.until(beat, 2)
    silence.set()
    return await reply


@pytest.mark.parametrize("events", [0, 2, 6], ids=["before any event", "before any output", "later"])
async def test_the_heartbeat_of_responses_is_an_event_that_the_sdk_passes_over(gateway, engine, events):
    (start, rest), silence = cut("vllm-responses-stream", events), asyncio.Event()
    engine.reply = stream(start, silence, rest)
    reply = await after_a_silence(gateway, RESPONSES, silence, b"event: keepalive")
    assert final_response(reply.body).output_text == ANSWER


async def test_a_retry_after_a_heartbeat_keeps_the_responses_id(gateway, engine):
    (start, rest), silence = cut("vllm-responses-stream", 2), asyncio.Event()
    engine.reply = in_turn(stream(start.replace(b"resp_", b"resp_first"), silence), stream(start + rest))
    reply = await after_a_silence(gateway, RESPONSES, silence, b"event: keepalive")
    response = final_response(reply.body)
    assert (response.id.startswith("resp_first"), response.output_text) == (True, ANSWER)
    assert reply.body.count(b"event: response.created") == 1


async def test_the_sdk_raises_the_cause_of_a_failure_after_a_heartbeat(gateway, engine):
    engine.reply = stream(silence := asyncio.Event(), b'data: {"error":{"code":400,"message":"No."}}\n\n')
    reply = await after_a_silence(gateway, RESPONSES, silence, b"event: keepalive")
    assert reply.events[-1]["response"]["error"]["message"] == "No."
    with pytest.raises(openai.APIError, match=r"No\."):
        final_response(reply.body)


@pytest.mark.parametrize("events", [0, 3])
async def test_the_heartbeat_of_messages_is_a_ping(gateway, engine, events):
    (start, rest), silence = cut("vllm-messages-stream", events), asyncio.Event()
    engine.reply = stream(start, silence, rest)
    reply = await after_a_silence(gateway, MESSAGES, silence, b'event: ping\ndata: {"type":"ping"}\n\n')
    messages = client_that_gets(anthropic.Anthropic, reply.body).messages
    with messages.stream(model="chat", messages=[], max_tokens=9) as events:
        assert events.get_final_text() == ANSWER
