"""Messages on a server that nothing is known about, and which therefore gets it as chat."""

import asyncio

import pytest

from tests.proxy.endpoints.samples import body_for
from tests.support.engine import DONE, delta, event, replay, stream, usage

PATH = "/v1/messages"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def text(words):
    return {"type": "text", "text": words}


async def test_an_agents_history_becomes_the_same_conversation(gateway, engine):
    call = {"type": "tool_use", "id": "call-1", "name": "look", "input": {"at": "sky"}}
    result = {"type": "tool_result", "tool_use_id": "call-1", "content": [text("It is blue."), IMAGE]}
    asked = {
        "system": [text("Be brief. "), text("Be kind.")],
        "messages": [
            {"role": "user", "content": "Look up."},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, call]},
            {"role": "user", "content": [result, text("And?")]},
        ],
        "tools": [{"name": name, "input_schema": {"type": "object"}} for name in ("look", "listen")],
        "tool_choice": {"type": "tool", "name": "look"},
        "stop_sequences": ["END"],
        "best_of": 50,
    }
    await gateway.post(PATH, body_for(PATH, **asked))
    sent = engine.received[0].body
    function = {"name": "look", "arguments": '{"at":"sky"}'}
    assert sent["messages"] == [
        {"role": "system", "content": "Be brief. Be kind."},
        {"role": "user", "content": "Look up."},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "call-1", "type": "function", "function": function}],
        }
        | dict.fromkeys(("reasoning", "reasoning_content"), "Hm."),
        {"role": "tool", "tool_call_id": "call-1", "content": "It is blue."},
        {
            "role": "user",
            "content": [
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
                text("And?"),
            ],
        },
    ]
    assert ([tool["function"]["name"] for tool in sent["tools"]], sent["tool_choice"]) == (
        ["look"],
        "required",
    )
    assert (sent["stop"], sent["max_tokens"], "best_of" in sent) == (["END"], 9, False)


@pytest.mark.parametrize(
    ("block", "said"),
    [
        ({"type": "text"}, "lacks its 'text' field"),
        ({"type": "text", "text": {"url": "data:,"}}, "wrong type"),
        ("Hello", "wrong type"),
        ({"type": "document", "source": {"type": "base64", "data": "AAAA"}}, "'document'"),
    ],
)
async def test_what_a_chat_cannot_carry_is_refused_and_not_dropped(gateway, engine, block, said):
    reply = await gateway.post(PATH, body_for(PATH) | {"messages": [{"role": "user", "content": [block]}]})
    assert (reply.status, said in reply.error["message"], engine.received) == (400, True, [])


@pytest.mark.parametrize(("engine_name", "output"), [("vllm", 8), ("llamacpp", 12)])
@pytest.mark.parametrize("streamed", [False, True])
async def test_each_engines_recorded_chat_becomes_a_message_with_its_counts(
    gateway, engine, engine_name, output, streamed
):
    engine.reply = replay(f"{engine_name}-chat{'-stream-continuous-usage' * streamed}")
    reply = await gateway.post(PATH, body_for(PATH, stream=streamed))
    message, ending = (reply.events[0]["message"], reply.events[-2]) if streamed else [reply.json()] * 2
    record, counts = await gateway.record(), ending["usage"]
    assert (message["model"], counts["input_tokens"] + counts["cache_read_input_tokens"]) == ("chat", 33)
    assert (record.prompt_tokens, record.completion_tokens, record.estimated) == (33, output, False)
    assert (counts["output_tokens"], counts["cache_read_input_tokens"]) == (output, record.cached_tokens)


async def test_two_tool_calls_are_two_blocks(gateway, engine):
    def calling(index, **call):
        return event({"choices": [{"delta": {"tool_calls": [{"index": index, **call}]}}]})

    engine.reply = stream(
        delta("Sure."),
        calling(0, id="a", function={"name": "look", "arguments": "{"}),
        calling(0, function={"arguments": "}"}),
        calling(1, id="b", function={"name": "listen", "arguments": "{}"}),
        delta("", finish="tool_calls"),
        DONE,
    )
    events = (await gateway.post(PATH, body_for(PATH, stream=True))).events
    starts = [
        (item["index"], item["content_block"].get("name")) for item in events if "content_block" in item
    ]
    assert starts == [(0, None), (1, "look"), (2, "listen")]
    assert [item["index"] for item in events if item["type"] == "content_block_stop"] == [0, 1, 2]
    assert (events[-2]["delta"]["stop_reason"], events[-1]["type"]) == ("tool_use", "message_stop")


async def test_a_stream_that_breaks_off_ends_in_an_error_and_never_in_a_stop(gateway, engine):
    engine.reply = stream(delta("one", counts=usage(10, 1)))
    reply = await gateway.post(PATH, body_for(PATH, stream=True))
    assert (reply.error["code"], b"message_stop" in reply.body) == ("upstream_broken_answer", False)


async def test_an_aborted_stream_is_billed_its_prompt_and_its_deltas(gateway, engine):
    engine.reply = stream(*(delta("word", counts=usage(10, n + 1)) for n in range(5)), asyncio.Event())
    reply = gateway.post(PATH, body_for(PATH, stream=True))
    await reply.until(b'"word"', 5)
    await reply.disconnect()
    assert (await gateway.record()).cost == 10 * 1000 + 5 * 10_000


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "robot", "content": "Hello"}]},
        {"messages": [{"role": "user", "content": {}}]},
        {"stop_sequences": 5},
    ],
    ids=str,
)
async def test_what_an_engine_would_silently_ignore_is_refused(gateway, engine, fields):
    assert ((await gateway.post(PATH, body_for(PATH, **fields))).status, engine.received) == (400, [])


async def test_a_schema_that_is_too_deep_only_as_a_chat_gets_400(gateway):
    schema, statuses = {}, set()
    for depth in range(256):
        schema = {"not": schema}
        if depth > 246:
            tools = [{"name": "look", "input_schema": schema}]
            statuses.add((await gateway.post(PATH, body_for(PATH, tools=tools))).status)
    assert statuses == {200, 400}


async def test_the_texts_of_a_tool_result_do_not_run_together(gateway, engine):
    result = {"type": "tool_result", "tool_use_id": "call-1", "content": [text("1"), text("2")]}
    await gateway.post(PATH, body_for(PATH, result) | {"system": ""})
    assert engine.received[0].body["messages"][0]["content"] == "1\n2"


@pytest.mark.parametrize(
    ("block", "read"),
    [
        ({"type": "document", "source": {"type": "content", "content": [text("1"), text("2")]}}, "1\n2"),
        ({"type": "document", "source": {"type": "content", "content": "1"}}, "1"),
        (
            {"type": "search_result", "title": "A", "source": "a.example", "content": [text("1")]},
            "A\na.example\n1",
        ),
    ],
)
async def test_a_block_that_is_made_of_texts_reaches_the_model(gateway, engine, block, read):
    assert (await gateway.post(PATH, body_for(PATH, block) | {"system": ""})).status == 200
    assert engine.received[0].body["messages"][0]["content"] == [text(read)]
