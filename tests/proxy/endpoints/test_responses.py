import asyncio

import pytest

from proxy.errors import ApiError
from tests.proxy.endpoints.samples import body_for, meter_for, named, payloads, relayed, sent
from tests.support.engine import event, in_turn, replay, stream

PATH = "/v1/responses"
CREATED = named("response.created", response={"model": "smollm2", "usage": None})
WORD = named("response.output_text.delta", delta="word")


def test_nothing_is_stored_and_only_one_answer_of_the_stated_length_is_made():
    sizes = dict.fromkeys(["n", "n_cmpl", "n_predict", "max_tokens", "max_completion_tokens"], 999)
    body = sent(PATH, store=True, max_output_tokens="5", include_reasoning=False, **sizes)
    assert body == sent(PATH) | {"store": False, "max_output_tokens": 5}


@pytest.mark.parametrize("field", ["previous_response_id", "conversation", "background"])
def test_a_request_for_stored_state_is_told_why_not(field):
    with pytest.raises(ApiError) as raised:
        sent(PATH, **{field: "true"})
    assert (raised.value.status, raised.value.param) == (400, field)
    assert "stores no responses" in raised.value.message


def test_only_tools_that_the_client_runs_reach_the_engine():
    own = [{"type": "function", "name": "mcp"}, {"type": "custom", "name": "patch"}]
    hosted = [{"type": "mcp", "server_url": "https://tools.example"}, {"type": "web_search_preview"}]
    assert sent(PATH, tools=hosted + own)["tools"] == own
    for kind in ("additional_tools", "tool_search_output"):
        assert sent(PATH, input=[{"type": kind, "tools": hosted + own}])["input"][0]["tools"] == own
    assert sent(PATH, tools=[{"type": "namespace", "tools": hosted + own}])["tools"][0]["tools"] == own


@pytest.mark.parametrize("ending", ["response.completed", "response.incomplete"])
def test_objects_that_the_client_wrote_are_neither_counted_nor_renamed(ending):
    decoy = {"model": "smollm2", "type": ending, "usage": {"input_tokens": 0, "output_tokens": 0}}
    response = {"metadata": decoy, "model": "smollm2", "tools": [decoy]}
    counts = {"usage": {"input_tokens": 9, "output_tokens": 4}}
    call = named("response.function_call_arguments.delta", delta='{"model":"smollm2"}')
    meter = meter_for(PATH, stream=True)

    opening = relayed(meter, named("response.created", response=response), call)
    assert (meter.done, meter.counted(), opening.endswith(call)) == (False, None, True)
    (closing,) = payloads(relayed(meter, named(ending, response=response | counts)))
    assert closing["response"] == response | counts | {"model": "chat"}
    assert (meter.done, meter.counted()) == (True, (9, 4, 0))


async def test_a_stream_that_breaks_before_any_output_is_tried_again_unseen(gateway, engine):
    engine.reply = in_turn(stream(CREATED), replay("vllm-responses-stream"))
    reply = await gateway.post(PATH, body_for(PATH, stream=True))
    assert [each["sequence_number"] for each in reply.events] == list(range(13))


@pytest.mark.parametrize(
    "ending",
    [b"", event({"error": {"code": 500}}), named("response.failed", response={"error": {"message": "No."}})],
    ids=["closed", "error", "failed"],
)
async def test_a_stream_that_breaks_later_ends_in_an_error_event(gateway, engine, ending):
    engine.reply = stream(CREATED, WORD, ending)
    reply = await gateway.post(PATH, body_for(PATH, stream=True))
    assert [each["type"] for each in reply.events][1:] == [
        "response.output_text.delta",
        "error",
        "response.failed",
    ]
    first, *_, last = (each.get("response") for each in reply.events)
    assert (last["id"], last["status"], last["error"]) == (first["id"], "failed", reply.error)
    assert [each["sequence_number"] for each in reply.events[2:]] == [2, 3]
    assert reply.error["code"].startswith("upstream_")
    assert (await gateway.record()).outcome == "partial"


async def test_an_aborted_stream_is_estimated_from_its_deltas(gateway, engine):
    engine.reply = stream(CREATED, WORD * 50, asyncio.Event())
    reply = gateway.post(PATH, body_for(PATH, stream=True))
    await reply.until(b'"word"', 50)
    await reply.disconnect()
    record = await gateway.record()
    assert (record.outcome, record.estimated, record.completion_tokens) == ("aborted", True, 50)
    assert 50 * 10_000 < record.cost < 60 * 10_000
