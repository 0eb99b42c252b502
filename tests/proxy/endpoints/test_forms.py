"""Forms that OpenAI's and Anthropic's APIs accept: each works, or its refusal names the cause."""

import pytest

from proxy.endpoints import ENDPOINTS
from proxy.errors import ApiError
from tests.proxy.endpoints.samples import body_for, sent
from tests.support.configuration import model, pool
from tests.support.engine import error

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
NESTED = [{"type": "function", "function": {"name": name}} for name in "ab"]
SAID = {"role": "user", "content": "Hi"}
FLAT = [{"type": "function", "name": name} for name in "ab"]


@pytest.fixture
async def on_llamacpp(start_gateway, engine):
    return await start_gateway('cache_isolation = "none"', pool(), model(engine.url, engine="llamacpp"))


@pytest.mark.parametrize("path", ENDPOINTS)
def test_an_optional_field_that_is_null_is_absent(path):
    optional = [
        "tools", "tool_choice", "instructions", "text", "stop", "n", "stream", "stream_options",
        "suffix", "top_n", "best_of", "encoding_format", "max_output_tokens", "previous_response_id",
        "items", "logit_bias",
    ]  # fmt: skip
    assert sent(path, **dict.fromkeys(optional)) == sent(path)


def test_so_is_a_null_in_a_message_an_item_a_tool_or_an_option():
    dumped = {"role": "assistant", "content": None, "name": None, "reasoning_content": None, "tool_calls": []}
    schema = {"default": None}
    tool = {"type": "function", "function": {"name": "a", "description": None, "parameters": schema}}
    chat = sent(CHAT, messages=[dumped], tools=[tool])
    assert chat["messages"] == [{"role": "assistant", "content": None, "tool_calls": []}]
    assert chat["tools"][0]["function"] == {"name": "a", "parameters": schema}

    item = {"role": "assistant", "content": "Hi", "status": None}
    response = sent(RESPONSES, input=[item], text={"format": None}, reasoning={"effort": None})
    assert response["input"] == [{"role": "assistant", "content": "Hi", "type": "message"}]
    assert (response["text"], response["reasoning"]) == ({}, {})


@pytest.mark.parametrize(
    ("path", "tools", "choice"),
    [
        (CHAT, NESTED, {"allowed_tools": {"mode": "required", "tools": NESTED[1:]}}),
        (RESPONSES, FLAT, {"mode": "required", "tools": [*FLAT[1:], {"type": "web_search"}]}),
    ],
)
def test_only_the_allowed_tools_are_offered(path, tools, choice):
    body = sent(path, tools=tools, tool_choice={"type": "allowed_tools", **choice})
    assert (body["tools"], body["tool_choice"]) == (tools[1:], "required")


@pytest.mark.parametrize("mode", ["auto", "none", "required"])
def test_a_mode_that_is_written_as_an_object_is_that_mode(mode):
    body = sent(CHAT, tools=NESTED, tool_choice={"type": mode})
    assert (body["tools"], body["tool_choice"]) == (NESTED, mode)


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"functions": [{"name": "a"}]}, 'as "tools"'),
        (CHAT, {"audio": {"voice": "alloy"}}, "audio"),
        (CHAT, {"tool_choice": {"type": "allowed_tools"}}, "allowed_tools"),
        (RESPONSES, {"tool_choice": {"type": "web_search_preview"}}, "hosted tools"),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}, "stores no responses"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, 'Set "store" to false'),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, 'Set "store" to false'),
        (
            MESSAGES,
            {"messages": [{"role": "assistant", "content": [{"type": "tool_result"}]}]},
            "tool_result",
        ),
    ],
)
def test_what_no_engine_would_obey_is_refused_by_name(path, fields, cause):
    with pytest.raises(ApiError) as raised:
        sent(path, **fields)
    assert (raised.value.status, cause in raised.value.message) == (400, True)


@pytest.mark.parametrize(
    ("path", "fields", "fitted"),
    [
        (CHAT, {"tools": NESTED, "tool_choice": NESTED[1]}, {"tools": NESTED[1:], "tool_choice": "required"}),
        (RESPONSES, {"tools": FLAT, "tool_choice": FLAT[1]}, {"tools": FLAT[1:], "tool_choice": "required"}),
        (MESSAGES, {"tools": FLAT, "tool_choice": {"type": "tool", "name": "b"}}, {"tools": FLAT[1:]}),
        (MESSAGES, {"tools": FLAT, "tool_choice": {"type": "none"}}, {"tools": None}),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_object"}}},
            {"response_format": {"type": "json_object"}},
        ),
        (RESPONSES, {"input": [{"type": "reasoning", "summary": []}, SAID]}, {"input": [SAID]}),
        (RESPONSES, {"top_logprobs": 0}, {"top_logprobs": None}),
        (TEXT, {"best_of": 1, "suffix": "", "echo": False}, {"best_of": None, "suffix": None}),
    ],
)
async def test_llamacpp_is_asked_in_a_form_that_it_obeys(on_llamacpp, engine, path, fields, fitted):
    await on_llamacpp.post(path, body_for(path, **fields))
    assert {field: engine.received[0].body.get(field) for field in fitted} == fitted


async def test_what_llamacpp_would_fail_on_is_refused_before_it_is_sent(on_llamacpp, engine):
    conversation = [{"role": "user", "content": "x"}]
    for path, field, value in [
        (TEXT, "echo", True),
        (TEXT, "suffix", "end"),
        (TEXT, "best_of", 2),
        ("/v1/embeddings", "input", conversation),
    ]:
        reply = await on_llamacpp.post(path, body_for(path, **{field: value}))
        assert (reply.status, reply.error["param"]) == (400, field)
    assert engine.received == []


async def test_a_built_in_tool_of_anthropics_is_refused_by_name(gateway):
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    reply = await gateway.post(MESSAGES, body_for(MESSAGES, tools=tools))
    assert (reply.status, "web_search_20250305" in reply.error["message"]) == (400, True)


async def test_an_overflow_on_messages_has_the_words_that_clients_match(gateway, engine):
    engine.reply = error(400, "This model's maximum context length is 512 tokens.")
    message = (await gateway.post(MESSAGES, body_for(MESSAGES))).error["message"]
    assert message == "prompt is too long: This model's maximum context length is 512 tokens."


async def test_large_integers_reach_the_engine_through_a_translation(gateway, engine):
    large = {"maximum": 18446744073709552000}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "a", "input": large}]}
    body = body_for(MESSAGES, tools=[{"name": "a", "input_schema": large}])
    assert (await gateway.post(MESSAGES, body | {"messages": [call, *body["messages"]]})).status == 200
    assert str(engine.received[0].body).count("18446744073709552000") == 2
