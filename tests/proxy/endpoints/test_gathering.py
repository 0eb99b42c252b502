"""Plain requests with no length, which go to the engine as streams when a limit applies."""

import asyncio
import json
import threading

import pytest

from proxy.endpoints import gathering, heavy_json
from tests.proxy.endpoints.gathered import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    WEATHER,
    answers_both_ways,
    say,
    steady,
)
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import DONE, answer, capture, delta, event, hang_up, in_turn, replay, stream, usage
from tests.support.real import SCRIPTS, engine_server
from tests.support.usage import put_budget

TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture
def start(start_gateway, engine):
    async def start(*parts, kind="vllm"):
        gateway = await start_gateway(pool(), model(engine.url, engine=kind), *parts)
        await put_budget(gateway, 100)
        return gateway

    return start


async def test_only_an_open_ended_request_under_a_limit_is_streamed_and_only_if_that_is_safe(
    start_gateway, engine, start_engine
):
    (llama := await start_engine()).received = engine.received
    gateway = await start_gateway(
        pool(),
        model(engine.url),
        model(llama.url, name="llama", engine="llamacpp"),
        model(engine.url, name="short", extra="max_output_tokens = 4096"),
        model(engine.url, name="thinker").replace("smollm2", "allenai/Olmo-3-7B-Think"),
    )
    limited = await gateway.new_key(tpm=10**8)
    cases = [
        (limited, {}, True),
        (limited, {"n": 1, "logprobs": True}, True),
        (limited, {"stop": "."}, False),
        (limited, {"model": "llama", "stop": ".", "tools": TOOLS}, True),
        (limited, {"model": "llama", "logprobs": True}, False),
        (limited, {"model": "llama", "messages": [{"role": "assistant", "content": "Well"}]}, False),
        (None, {}, False),
        (limited, {"max_tokens": 10_000}, False),
        (limited, {"model": "short"}, False),
        (limited, {"model": "thinker"}, False),
        (limited, {"prompt_logprobs": 1}, False),
        (limited, {"a_new_field": 1}, False),
        (limited, {"tools": TOOLS}, False),
        (limited, say("</think>"), False),
        (limited, {"model": "llama", "stop": list("abcde")}, False),
    ]
    for key, fields, is_streamed in cases:
        reply = await gateway.chat(key=key, **fields)
        assert (reply.status, reply.headers["content-type"]) == (200, "application/json")
        assert engine.received[-1].body.get("stream", False) is is_streamed, fields
    assert {(row.streamed, row.estimated, row.completion_tokens) for row in await gateway.records()} == {
        (False, False, 3)
    }


async def test_vllms_recorded_stream_gives_its_recorded_answer(start, engine):
    gateway, engine.reply = await start(), replay("vllm-chat-stream-continuous-usage")
    plain = json.loads(capture("vllm-chat")[1]) | {"model": "chat"}
    # The stream was recorded second, and found the prompt cached.
    plain["usage"]["prompt_tokens_details"] |= {"cached_tokens": 32, "created_cache_tokens": 0}
    assert steady((await gateway.chat()).json()) == steady(plain)


async def test_interleaved_choices_and_tool_calls_are_sorted_out(start, engine):
    def piece(index, finish=None, **delta):
        choice = {"index": index, "delta": delta, "finish_reason": finish}
        return event({"id": "one", "choices": [choice], "timings": {"prompt_n": 5, "predicted_n": 4}})

    def call(index, **function):
        return [{"index": index, "function": function, **({"id": f"c{index}"} if "name" in function else {})}]

    engine.reply = stream(
        piece(1, reasoning_content='"é'),
        piece(0, tool_calls=call(0, name="a", arguments="{")),
        piece(0, tool_calls=call(1, name="b", arguments="{}")),
        piece(1, reasoning_content="\n", content="Hi"),
        piece(0, "tool_calls", tool_calls=call(0, arguments="}")),
        piece(1, "stop"),
        DONE,
    )
    whole = (await (await start(kind="llamacpp")).chat(n=2, tools=TOOLS)).json()
    calls = [{"id": f"c{n}", "function": {"name": name, "arguments": "{}"}} for n, name in enumerate("ab")]
    assert [(choice["message"], choice["finish_reason"]) for choice in whole["choices"]] == [
        ({"role": "assistant", "content": "", "tool_calls": calls}, "tool_calls"),
        ({"role": "assistant", "content": "Hi", "reasoning_content": '"é\n'}, "stop"),
    ]
    assert (whole["id"], whole["object"], whole["usage"]["total_tokens"]) == ("one", "chat.completion", 13)


async def test_an_attempt_that_breaks_off_is_made_again_unseen_and_unbilled(start, engine):
    gateway = await start('limits {\nheartbeat = "1ms"\n}')
    engine.reply = in_turn(hang_up(delta("lost ", counts=usage(10, 50))), answer())
    assert (await gateway.chat()).json()["choices"][0]["message"]["content"] == "word word end"
    record = await gateway.record()
    assert (record.attempts, record.completion_tokens, record.first_token_ms) == (2, 3, None)


async def test_a_client_that_leaves_pays_for_what_the_engine_had_counted(start, engine):
    gateway, engine.reply = await start(), stream(delta("word", counts=usage(10, 700)), asyncio.Event())
    reply, running = gateway.chat(), gateway.gateway.unrecorded.running
    await eventually(lambda: any(request.meter.events for request in running))
    await reply.disconnect()
    record = await gateway.record()
    assert (record.outcome, record.completion_tokens, record.estimated) == ("aborted", 700, False)


async def test_a_large_answer_is_put_together_off_the_event_loop(start, engine, monkeypatch):
    gateway, threads = await start(), []
    monkeypatch.setattr(heavy_json, "MAX_LIGHT_BYTES", 1000)
    monkeypatch.setattr(gathering, "trimmed", lambda text: threads.append(threading.current_thread()) or text)
    for tokens in (2, 500):
        engine.reply = answer(completion=tokens)
        assert (await gateway.chat()).status == 200
    assert [thread.name for thread in threads] == ["MainThread", "json_0"]


async def test_max_response_bytes_bounds_the_answer_and_not_its_events(start, engine):
    gateway, statuses = await start("limits {\nmax_response_bytes = 2000\n}"), []
    for tokens in (200, 500):
        engine.reply = answer(completion=tokens)
        statuses.append((reply := await gateway.chat()).status)
    assert (statuses, reply.error["code"]) == ([200, 502], "response_too_large")


@pytest.mark.long
def test_llama_servers_gathered_answers_are_its_plain_ones(tmp_path, llama_server):
    must_call = {"tool_choice": "required"}
    cases = [
        (CHAT, say("Hi", stop=["e"])),
        (CHAT, say("Go.", tools=TOOLS, **must_call)),
        (COMPLETIONS, {"prompt": "1, 2, 3,", "stop": "6"}),
        (RESPONSES, {"input": "Go.", "tools": [{"type": "function", **WEATHER}], **must_call}),
        (CHAT, say("Hi", stop=["e"], n=2)),
    ]
    template = ["--jinja", "--chat-template-file", SCRIPTS / "tools-and-thinking.jinja"]
    # So small a model may never stop by itself.
    with engine_server("llama-server", tmp_path / "llama.log", "--n-predict", 32, *template) as url:
        pairs = answers_both_ways(tmp_path, url, "llamacpp", cases)
    plain, gathered = map(list, zip(*pairs, strict=True))
    # Its plain answer counts only the first of the choices.
    assert gathered[-1].pop("usage")["completion_tokens"] == 2 * plain[-1].pop("usage")["completion_tokens"]
    assert gathered == plain
    assert {"reasoning_content", "tool_calls"} <= gathered[1]["choices"][0]["message"].keys()
