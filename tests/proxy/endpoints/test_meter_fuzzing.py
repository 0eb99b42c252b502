"""The meters, on real answers that have been damaged at random. FUZZ_CASES=100000 makes a long run."""

import json
import os
import random
from dataclasses import replace

import pytest

from proxy.endpoints import ENDPOINTS
from proxy.engines.sse import EventReader, data_of
from proxy.errors import ApiError
from tests.proxy.endpoints.samples import meter_for
from tests.support.engine import CAPTURES, capture

CASES = int(os.environ.get("FUZZ_CASES", "60"))
NAMES = sorted(
    path.stem
    for kind in ("chat", "completions", "responses", "messages", "embeddings")
    for path in CAPTURES.glob(f"*-{kind}*.txt")
    if "on-chat-model" not in path.stem
)
VALUES = [
    None, True, 0, -1, 3, 2**31, 2**70, 1.5, float("nan"), float("inf"), "", "x", "²", "9" * 5000, "\ud83d",
    "error", "stop", "a\n\nb", "response.created", "response.completed", "message_stop", "message_delta",
    [], [None], [[]], [{}], {}, {"a": {}}, {"index": []}, {"message": []}, {"code": {}, "type": []},
    {"prompt_tokens": 1},
]  # fmt: skip
FIELDS = [
    "error", "usage", "timings", "choices", "type", "object", "model", "id", "index", "response", "message",
    "delta", "status", "tool_calls", "content", "reasoning", "finish_reason", "input_tokens",
    "total_tokens", "stop_reason",
]  # fmt: skip
BYTES = [
    b"\n",
    b"\n\n",
    b"\r",
    b'"',
    b"\\",
    b"{",
    b"}",
    b",",
    b"\xff",
    b"data:",
    b"event:",
    b"[DONE]",
    b"error:",
]


def damage_value(node, chance):
    if isinstance(node, list | dict) and node and chance.random() < 0.8:
        key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
        node[key] = damage_value(node[key], chance)
        return node
    value = json.loads(json.dumps(chance.choice(VALUES)))
    return (
        node | {chance.choice(FIELDS): value} if isinstance(node, dict) and chance.random() < 0.8 else value
    )


def damage(answer, chance):
    """Says too whether each piece of data is still JSON."""
    lines = answer.split(b"\n")
    for _ in range(chance.randint(1, 4)):
        at = chance.choice([number for number, line in enumerate(lines) if b"{" in line] or [0])
        head, brace, rest = lines[at].partition(b"{")
        if brace and head in (b"", b"data: "):
            separators = chance.choice([(",", ":"), (", ", ": ")])
            lines[at] = (
                head
                + json.dumps(damage_value(json.loads(brace + rest), chance), separators=separators).encode()
            )
    events = b"\n".join(lines).split(b"\n\n")
    if len(events) > 1 and chance.random() < 0.3:
        events[chance.randrange(len(events))] = chance.choice(events)
    damaged = b"\n\n".join(events)
    if chance.random() < 0.7:
        return damaged, True
    at = chance.randrange(len(damaged))
    return damaged[:at] + chance.choice(BYTES) + damaged[at + chance.choice([0, 1, 30, 9999]) :], False


def read(meter, answer, chance):
    """The pieces of JSON that the client gets."""
    if not meter.request.work.stream:
        return [meter.read_answer(answer)]
    reader, outgoing = EventReader(), []
    for event in reader.feed(answer):
        if chance.random() < 0.05:
            outgoing.append(meter.stream_format.heartbeat())
        if not meter.done:
            outgoing.append(meter.read_event(event))
    if not meter.done:
        outgoing.append(meter.end_of_stream(reader.rest()))
    events = b"\n\n".join(filter(None, outgoing)).split(b"\n\n")
    return [data for data in map(data_of, events) if data not in (None, b"[DONE]")]


def meters_for(name):
    engine, kind, *_ = name.split("-")
    path = "/v1/chat/completions" if kind == "chat" else f"/v1/{kind}"
    forms = [{}, {"n": 2}, {"stream_options": {"include_usage": True}}]
    meters = [meter_for(path, engine, stream="stream" in name, **fields) for fields in forms]
    if kind == "chat":
        request = meter_for("/v1/messages", engine, stream="stream" in name).request
        meters.append(ENDPOINTS["/v1/messages"].meter(replace(request, as_chat=True)))
    return meters


@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_answer_is_passed_on_whole_or_is_a_failure_and_its_counts_stay_sane(name):
    chance, meters, whole = random.Random(name), meters_for(name), 0
    for _ in range(CASES):
        (answer, is_json), like = damage(capture(name)[1], chance), chance.choice(meters)
        meter = type(like)(like.request)
        try:
            pieces = read(meter, answer, chance)
        except ApiError as failure:
            assert 400 <= failure.status <= 599
            ENDPOINTS["/v1/messages"].error_format.error_event(failure)
            meter.stream_format.failure(failure)
        else:
            assert meter.done
            whole += 1
            for piece in pieces if is_json else ():
                json.loads(piece)
        if counted := meter.counted():
            billed = meter.extrapolate(counted)
            assert all(type(count) is int and 0 <= count < 2**34 for count in billed), answer
            assert billed.cached <= billed.prompt, answer
    assert whole > CASES / 10
