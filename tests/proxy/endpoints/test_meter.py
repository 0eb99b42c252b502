"""Every recorded answer of the real engines, through its endpoint's meter."""

import re
from unittest import mock

import orjson
import pytest
import time_machine

from tests.proxy.endpoints.samples import MODELS, meter_for, payloads, relayed
from tests.support.engine import CAPTURES, capture

PATHS = {"chat": "/v1/chat/completions"}
# Prompt, completion and cached tokens, as each capture states them.
STREAMS = {
    "llamacpp-chat-stream-continuous-usage": (33, 12, 32),
    "llamacpp-chat-stream-no-usage": (33, 12, 32),
    "llamacpp-chat-stream-usage": (33, 12, 32),
    "llamacpp-completions-stream-usage": (5, 6, 4),
    "llamacpp-messages-stream": (33, 12, 32),
    "llamacpp-responses-stream": (33, 16, 32),
    "vllm-chat-stream-continuous-usage": (33, 8, 32),
    "vllm-chat-stream-no-usage": None,
    "vllm-chat-stream-usage": (33, 8, 32),
    "vllm-completions-stream-usage": (5, 6, 0),
    "vllm-messages-stream": (33, 8, 32),
    "vllm-responses-stream": (33, 8, 32),
}
ANSWERS = {
    "llamacpp-messages": (33, 12, 32),
    "llamacpp-responses": (33, 16, 0),
    "vllm-messages": (33, 8, 32),
    "vllm-responses": (33, 8, 32),
}


def meter_of(name, **fields):
    engine, endpoint, *_ = name.split("-")
    return meter_for(PATHS.get(endpoint, f"/v1/{endpoint}"), engine, **fields)


def test_every_captured_stream_is_listed():
    assert {path.stem for path in CAPTURES.glob("*-stream*") if "error" not in path.stem} == set(STREAMS)


@pytest.mark.parametrize("name", STREAMS)
@time_machine.travel(1_800_000_000, tick=False)
def test_a_stream_split_at_any_byte_gives_the_same_output_and_usage(name):
    stream, whole = capture(name)[1], meter_of(name, stream=True)
    expected = relayed(whole, stream)
    assert (whole.done, whole.counted()) == (True, STREAMS[name])
    for offset in range(len(stream)):
        meter = type(whole)(whole.request)
        assert relayed(meter, stream[:offset], stream[offset:]) == expected, offset
        assert (meter.done, meter.counted()) == (True, STREAMS[name]), offset


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_changes_only_in_its_models_name_and_its_counts(name):
    stream = capture(name)[1]
    meter = meter_of(name, stream=True, stream_options={"include_usage": True})
    renamed = stream.replace(b'"smollm2"', f'"{MODELS[name.split("-")[0]]}"'.encode())
    got, expected = payloads(relayed(meter, stream)), payloads(renamed)
    for chunk in [*got, *expected]:
        if chunk.get("choices"):
            chunk.update(usage=None, timings=None)
    # These streams have no chunk of usage alone, so the gateway adds one.
    if name in ("llamacpp-chat-stream-no-usage", "llamacpp-completions-stream-usage"):
        assert got.pop()["usage"]["completion_tokens"] == STREAMS[name][1]
    # llama.cpp's opening events get the fields that they lack.
    if name == "llamacpp-responses-stream":
        for ours, theirs in zip(got[:2], expected[:2], strict=True):
            assert ours.pop("response").items() > theirs.pop("response").items()
    assert got == expected


@pytest.mark.parametrize("name", STREAMS)
def test_an_ordinary_token_is_not_decoded(name):
    def decodes(stream):
        meter = meter_of(name, stream=True)
        with mock.patch("orjson.loads", wraps=orjson.loads) as loads:
            relayed(meter, stream)
        return loads.call_count

    events = capture(name)[1].split(b"\n\n")
    token = [event for event in events if re.search(rb'"finish_reason":null|event: \S+delta\n', event)][1]
    longer = [copy for event in events for copy in [event] * (100 if event == token else 1)]
    assert 0 < decodes(b"\n\n".join(events)) == decodes(b"\n\n".join(longer))


@pytest.mark.parametrize("name", ANSWERS)
def test_a_plain_answer_changes_only_in_its_models_name(name):
    meter, body = meter_of(name), capture(name)[1]
    assert orjson.loads(meter.read_answer(body)) == orjson.loads(body) | {"model": meter.request.asked_model}
    assert meter.counted() == meter.extrapolate(meter.counted()) == ANSWERS[name]


@pytest.mark.parametrize("name", STREAMS)
def test_the_id_that_is_noted_is_the_one_in_the_stream(name):
    meter = meter_of(name, stream=True)
    first = payloads(relayed(meter, capture(name)[1]))[0]
    assert meter.answer_id() == (first.get("response") or first.get("message") or first)["id"]


@pytest.mark.parametrize("name", ANSWERS)
def test_the_id_that_is_noted_is_the_one_in_the_plain_answer(name):
    meter = meter_of(name)
    assert orjson.loads(meter.read_answer(capture(name)[1]))["id"] == meter.answer_id()


@pytest.mark.parametrize("order", [("id", "choices", "usage"), ("choices", "usage", "id")])
def test_the_id_of_an_answer_too_large_to_parse_is_noted_at_either_end(order):
    choice = {"message": {"content": "x" * 300_000, "tool_calls": [{"id": "call-1"}]}}
    fields = {"id": "chatcmpl-Ab1", "choices": [choice], "usage": {"prompt_tokens": 1}}
    meter = meter_of("vllm-chat")
    meter.read_answer(orjson.dumps({name: fields[name] for name in order}))
    assert meter.answer_id() == "chatcmpl-Ab1"


@pytest.mark.parametrize("id", [7, "", "some words of a prompt", "a" * 97, "a\0"])
def test_what_is_not_an_id_is_not_recorded_as_one(id):
    meter = meter_of("vllm-chat")
    meter.read_answer(orjson.dumps({"id": id, "choices": []}))
    assert meter.answer_id() == ""
