import asyncio

import pytest

from tests.proxy.endpoints.samples import body_for, meter_for, named, relayed, sent
from tests.support.configuration import model, pool
from tests.support.engine import stream

PATH = "/v1/messages"
COUNTS = {"input_tokens": 1, "cache_creation_input_tokens": 9, "cache_read_input_tokens": 20}
START = named("message_start", message={"model": "smollm2", "usage": COUNTS | {"output_tokens": 0}})
WORD = named("content_block_delta", delta={"type": "text_delta", "text": "word"})


@pytest.fixture
async def gateway(start_gateway, engine):
    """With no isolation to keep, Messages goes to any server as it is."""
    return await start_gateway('cache_isolation = "none"', pool(), model(engine.url))


def test_the_models_output_limit_holds():
    body = sent(PATH, model="limited", max_tokens=32_000, n_predict=999, n=2)
    assert body == sent(PATH) | {"max_tokens": 100}


def test_tool_calls_and_thinking_pass_unchanged_and_are_not_taken_for_counts():
    decoy = {"model": "smollm2", "type": "message_stop", "usage": {"input_tokens": 0}, "error": "none"}
    blocks = [
        named("content_block_delta", delta={"type": "thinking_delta", "thinking": "event: message_stop\n"}),
        named("content_block_start", content_block={"type": "tool_use", "input": decoy}),
        named(
            "content_block_delta", delta={"type": "input_json_delta", "partial_json": '{"model":"smollm2"'}
        ),
    ]
    meter = meter_for(PATH, stream=True)
    relayed(meter, START)
    assert relayed(meter, *blocks) == b"".join(blocks)
    assert (meter.done, meter.counted()) == (False, (30, 0, 20))


async def test_an_aborted_stream_is_billed_its_exact_prompt_and_its_deltas(gateway, engine):
    engine.reply = stream(START, WORD * 50, asyncio.Event())
    reply = gateway.post(PATH, body_for(PATH, stream=True, max_tokens=100))
    await reply.until(b'"word"', 50)
    await reply.disconnect()
    record = await gateway.record()
    assert (record.prompt_tokens, record.cached_tokens, record.estimated) == (30, 20, True)
    assert record.cost == 10 * 1000 + 20 * 100 + 50 * 10_000


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        (b"", "api_error"),
        (b'event: error\ndata: {"code":500,"message":"No."}\n\n', "api_error"),
        (named("error", error={"type": "invalid_request_error", "message": "No."}), "invalid_request_error"),
    ],
    ids=["closed", "llamacpp", "vllm"],
)
async def test_a_broken_stream_ends_in_anthropics_error_event(gateway, engine, ending, kind):
    engine.reply = stream(START, WORD, ending)
    reply = await gateway.post(PATH, body_for(PATH, stream=True))
    assert reply.body.split(b"\n\n")[-2].startswith(b"event: error\n")
    assert (reply.events[-1]["type"], reply.error["type"]) == ("error", kind)


async def test_refusals_before_the_body_is_read_are_anthropics_too(gateway):
    reply = await gateway.post(PATH, {}, headers={"authorization": "", "x-api-key": "wrong"})
    assert (reply.status, reply.json()["type"], reply.error["type"]) == (401, "error", "authentication_error")
    assert reply.headers["request-id"] == reply.headers["x-request-id"]
    assert (await gateway.post(f"{PATH}/batches", {})).error["type"] == "not_found_error"
