"""A failure is never a success, a whole answer never a failure, and a count that was given is used."""

import json
from unittest import mock

import orjson
import pytest

from proxy.endpoints import ENDPOINTS
from proxy.errors import ApiError
from tests.proxy.endpoints.samples import body_for, meter_for, named, payloads, plain, whole_stream
from tests.support.engine import DONE, capture, delta, event, usage

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
BEGUN = {
    CHAT: delta("a") + delta("b"),
    "/v1/completions": delta("a") + delta("b"),
    RESPONSES: named("response.created", response={}) + named("response.output_text.delta", delta="a"),
    MESSAGES: named("message_start", message={}) + named("content_block_delta", delta={}),
}
ERRORS = [
    ({"error": {"code": 500, "message": "No."}}, 502),
    ({"error": {"code": 400, "message": "No."}}, 400),
    ({"error": {"code": "400", "message": "No."}}, 400),
    ({"error": {"code": 503}}, 503),
    ({"error": "No."}, 502),
    ({"object": "error", "message": "No.", "type": "BadRequestError", "code": 400}, 400),
    ({"type": "error", "error": {"type": "invalid_request_error", "message": "No."}}, 400),
    ({"type": "error", "code": "server_error", "message": "No."}, 502),
    ({"code": 400, "message": "No."}, 400),
    ({"detail": "No."}, 502),
    ({"choices": [{"index": 0, "finish_reason": None}], "error": {"code": 400, "message": "No."}}, 400),
]
FRAMES = [b"data: %b\n\n", b"event: error\ndata: %b\n\n", b"error: %b\n\n", b"data: %b", b"%b", b"%b\n\n"]


def status_of(read, *arguments):
    with pytest.raises(ApiError) as raised:
        read(*arguments)
    return raised.value.status


def chat_meter(engine="vllm", **fields):
    return meter_for(CHAT, engine, stream=True, stream_options={"include_usage": True}, **fields)


@pytest.mark.parametrize("path", ENDPOINTS)
def test_a_plain_error_with_status_200_is_a_failure_by_its_code(path):
    meter = meter_for(path)
    for error, status in ERRORS:
        assert status_of(meter.read_answer, json.dumps(error).encode()) == status, error


@pytest.mark.parametrize("path", BEGUN)
@pytest.mark.parametrize("frame", FRAMES)
def test_so_is_one_in_a_stream_however_it_is_framed(path, frame):
    request = meter_for(path, stream=True).request
    for error, status in ERRORS:
        ending = frame % json.dumps(error).encode() + (DONE if frame.endswith(b"\n") else b"")
        for before in (b"", BEGUN[path]):
            assert status_of(whole_stream, ENDPOINTS[path].meter(request), before + ending) == status, error


@pytest.mark.parametrize(
    ("path", "stream"),
    [
        (CHAT, DONE),
        (CHAT, BEGUN[CHAT] + delta("", finish="abort") + DONE),
        (CHAT, BEGUN[CHAT] + delta("", finish="error") + DONE),
        (CHAT, BEGUN[CHAT] + b"event: error\ndata: Out of memory\n\n" + DONE),
        (CHAT, BEGUN[CHAT] + delta("c", finish="stop")[:-4]),
        (RESPONSES, BEGUN[RESPONSES] + named("response.completed", response={"status": "failed"})),
        (RESPONSES, BEGUN[RESPONSES] + named("response.failed")),
        (RESPONSES, BEGUN[RESPONSES] + DONE),
        (MESSAGES, BEGUN[MESSAGES] + DONE),
    ],
)
def test_a_stream_that_the_engine_gave_up_is_a_failure(path, stream):
    assert status_of(whole_stream, meter_for(path, stream=True), stream) == 502


@pytest.mark.parametrize(
    ("path", "answer"),
    [(CHAT, {}), (CHAT, {"choices": [{"finish_reason": "abort"}]}), (RESPONSES, {"status": "failed"})],
)
def test_so_is_such_a_plain_answer(path, answer):
    assert status_of(meter_for(path).read_answer, json.dumps(answer).encode()) == 502


async def test_an_error_with_status_200_is_tried_again_and_costs_nothing(gateway, engine):
    engine.reply = plain({"error": {"code": 500, "message": "No."}})
    reply = await gateway.post(CHAT, body_for(CHAT))
    record = await gateway.record()
    assert (reply.status, record.outcome, record.cost, record.attempts > 1) == (502, "failed", 0, True)


@pytest.mark.parametrize("name", ["vllm-chat-stream-usage", "vllm-responses-stream", "vllm-messages-stream"])
@pytest.mark.parametrize(
    "change",
    [
        lambda stream: stream.rstrip(),
        lambda stream: stream[: stream.rindex(b"\n\n", 0, -3)] if b"input_tokens_d" not in stream else stream,
        lambda stream: b"\n".join(line for line in stream.split(b"\n") if not line.startswith(b"event")),
        lambda stream: stream.replace(b"event: ", b"event:").replace(b"data: ", b"data:"),
        lambda stream: stream.replace(b"\n\n", b"\n\nevent: ping\ndata: ping\n\n"),
        lambda stream: stream.replace(b"data: {", b'data: {"error":null,"a":NaN,"b":"\\ud83d\xf0",'),
    ],
    ids=["no last blank line", "no closing event", "no names", "no spaces", "pings", "not quite JSON"],
)
def test_a_whole_stream_is_no_failure(name, change):
    meter = meter_for(CHAT if "chat" in name else f"/v1/{name.split('-')[1]}", stream=True)
    assert b"Hello" in whole_stream(meter, change(capture(name)[1]))
    assert (meter.done, meter.counted()) == (True, (33, 8, 32))
    assert meter.events >= 5


def test_an_answer_that_repeats_deep_tools_is_no_failure():
    answer = b'{"model":"smollm2","usage":{"input_tokens":1},"tools":' + b"[" * 300 + b"]" * 300 + b"}"
    assert meter_for(RESPONSES).read_answer(answer) == answer.replace(b"smollm2", b"chat")


def test_a_stream_is_whole_with_fewer_choices_than_were_generated():
    meter = meter_for("/v1/completions", stream=True, best_of=3)
    assert whole_stream(meter, delta("a", finish="stop")).endswith(DONE)


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
@pytest.mark.parametrize(
    "ending",
    [
        delta("", finish="stop", counts=usage(10, 3)) + DONE,
        delta("", finish="stop", counts=usage(10, 3)),
        delta("", finish="stop") + delta("", counts=usage(10, 3)) + DONE,
        delta("", finish="stop", counts=usage(10, 3)) + event({"choices": [], "usage": usage(10, 3)}) + DONE,
        delta("", finish="stop", counts=usage(10, 3)) + event({"choices": [], "usage": usage(0, 0)}) + DONE,
    ],
    ids=["on the finishing chunk", "and no mark", "on an empty choice", "twice", "then zeros"],
)
def test_a_client_that_asked_gets_the_usage_once_and_last(engine, ending):
    meter = chat_meter(engine)
    *chunks, last = payloads(whole_stream(meter, BEGUN[CHAT] + ending))
    assert not any("usage" in chunk for chunk in chunks)
    assert (last["choices"], last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (
        [],
        10,
        3,
    )
    assert meter.counted() == (10, 3, 0)
    assert b"usage" not in whole_stream(meter_for(CHAT, engine, stream=True), BEGUN[CHAT] + ending)


def test_the_client_gets_the_sum_of_llamacpps_choices():
    ends = [delta("", finish="stop", index=n) + event({"choices": [], "usage": usage(10, 3)}) for n in (0, 1)]
    chunks = payloads(whole_stream(chat_meter("llamacpp", n=2), b"".join(ends) + DONE))
    assert [chunk["usage"]["total_tokens"] for chunk in chunks if "usage" in chunk] == [16]


@pytest.mark.parametrize(
    ("path", "answer", "counted"),
    [
        ("/v1/rerank", {"usage": {"total_tokens": 12}}, (12, 0, 0)),
        (CHAT, {"usage": {"prompt_tokens": 10, "total_tokens": 13}}, (10, 3, 0)),
        (CHAT, {"usage": {"prompt_tokens": 10.0, "completion_tokens": "3"}}, (10, 3, 0)),
        (CHAT, {"usage": {"input_tokens": 10, "output_tokens": 3}}, (10, 3, 0)),
        (CHAT, {"timings": {"cache_n": 4, "prompt_n": 6, "predicted_n": 3}}, (10, 3, 4)),
        (RESPONSES, {"usage": usage(10, 3, 4)}, (10, 3, 4)),
        (CHAT, {"usage": usage(0, 0)}, None),
        (CHAT, {"usage": usage(True, -1)}, None),
    ],
)
def test_a_count_is_used_in_any_spelling_and_a_stand_in_is_not(path, answer, counted):
    meter = meter_for(path)
    meter.read_answer(json.dumps(answer).encode())
    assert meter.counted() == counted


def test_a_messages_later_zero_does_not_erase_its_prompt():
    start = named("message_start", message={"usage": {"input_tokens": 9}})
    end = named(
        "message_delta", delta={"stop_reason": "end_turn"}, usage={"input_tokens": 0, "output_tokens": 4}
    )
    whole_stream(meter := meter_for(MESSAGES, stream=True), start + end)
    assert meter.counted() == (9, 4, 0)


@pytest.mark.parametrize("path", [CHAT, "/v1/embeddings"])
def test_a_large_answer_is_counted_and_renamed_without_being_parsed(path):
    decoy = {"text": '"usage":{"prompt_tokens":1},"model":"other"'}
    answer = {"a": decoy, "model": "smollm2", "data": [0.5] * 100_000, "usage": usage(10, 3, 4), "z": decoy}
    meter = meter_for(path)
    with mock.patch("orjson.loads", wraps=orjson.loads) as loads:
        passed = meter.read_answer(json.dumps(answer).encode())
    assert (json.loads(passed), meter.counted()) == (answer | {"model": "chat"}, (10, 3, 4))
    assert max(len(call.args[0]) for call in loads.call_args_list) < 200
    assert status_of(meter_for(path).read_answer, passed[:-20]) == 502
