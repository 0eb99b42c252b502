"""What a request is charged for when its engine did not count it."""

import asyncio

import pytest
from aiohttp import web

from proxy.endpoints.prompts import prompt_of
from proxy.limits import tokenizer
from proxy.limits.estimates import TokenRates
from proxy.pipeline import unrecorded
from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool
from tests.support.engine import after, answer, delta, never, stream
from tests.support.usage import put_budget

RULES = "\n".join(["-" * 64] * 700)
# The engine's count of them, in a message.
RULES_TOKENS = 1430


def says(text, **fields):
    return {"model": "chat", "messages": [{"role": "user", "content": text}], **fields}


def counts(tokens, asked=None):
    async def reply(request):
        if asked is not None:
            asked.append((request.path, await request.json()))
        return web.json_response({"count": tokens, "input_tokens": tokens, "tokens": [1] * tokens})

    return reply


async def hang_up(gateway, engine, body, path="/v1/chat/completions", **options):
    engine.reply, before = never(), len(engine.received)
    reply = gateway.post(path, body, **options)
    await eventually(lambda: len(engine.received) > before)
    await reply.disconnect()


@pytest.fixture
async def gateway(start_gateway, engine):
    return await start_gateway(pool(), model(engine.url, extra="context_length = 8192"), clock=Clock())


async def test_without_a_tokenizer_the_estimate_is_low_but_not_nothing_and_is_shown(gateway, engine):
    await hang_up(gateway, engine, says(RULES, stream=True, max_tokens=9), "/v1/messages")
    record = await gateway.record()
    shown = (await gateway.admin("GET", f"requests/{record.id}")).json()
    assert RULES_TOKENS / 3 < shown["prompt_tokens"] <= RULES_TOKENS
    assert (shown["completion_tokens"], shown["estimated"]) == (0, True)
    assert record.cost == shown["prompt_tokens"] * 1000


@pytest.mark.parametrize("true_count", [5, RULES_TOKENS])
async def test_the_tokenizers_count_replaces_the_guess_in_the_record_and_the_budget(
    gateway, engine, true_count
):
    await put_budget(gateway, 1)
    engine.tokenizer = counts(true_count)
    await hang_up(gateway, engine, says(RULES, stream=True, max_tokens=9), "/v1/messages")
    record = await gateway.record()
    (budget,) = (await gateway.get("/v1/usage")).json()["budgets"]
    assert (record.prompt_tokens, record.cost, record.estimated) == (true_count, true_count * 1000, True)
    assert (round(budget["spent"] * 1e9), budget["held"]) == (record.cost, 0)


@pytest.mark.parametrize("true_count", [0, 50_000])
async def test_an_estimate_never_passes_the_context(start_gateway, engine, true_count):
    gateway = await start_gateway(
        pool(), model(engine.url, extra="context_length = 100"), clock=(clock := Clock())
    )
    engine.reply, engine.tokenizer = never(), counts(true_count)
    replies = [gateway.post("/v1/chat/completions", says("word " * 200))]
    await eventually(lambda: engine.running)
    clock.advance(100)
    await replies[0].disconnect()
    record = await gateway.record()
    assert (record.prompt_tokens, record.completion_tokens) == (100, 0)


async def test_a_streams_estimate_never_passes_max_tokens(gateway, engine):
    engine.reply = stream(*[delta("word")] * 5, asyncio.Event())
    reply = gateway.chat(stream=True, max_tokens=3)
    await reply.until(b"word", 5)
    await reply.disconnect()
    assert (await gateway.record()).completion_tokens == 3


async def test_the_tokenizer_holds_no_slot_and_no_place_of_the_clients(gateway, engine):
    key, engine.tokenizer = await gateway.new_key(max_inflight=1), after(gate := asyncio.Event(), counts(77))
    await hang_up(gateway, engine, says("Hello"), key=key)
    (main,) = (await gateway.admin("GET", "fairshare")).json()["data"]
    engine.reply = answer()
    assert (main["inflight"], (await gateway.chat(key=key)).status) == (0, 200)
    gate.set()
    assert [record.prompt_tokens for record in await gateway.records()] == [77, 10]


@pytest.mark.parametrize(
    "bound",
    [
        (tokenizer, "DEADLINE_SECONDS", 0.01),
        (unrecorded, "MAX_RECOUNTS", 0),
        (unrecorded, "MAX_RECOUNT_BYTES", 9),
    ],
    ids=lambda bound: bound[1],
)
async def test_past_a_bound_the_guess_stands(gateway, engine, monkeypatch, bound):
    monkeypatch.setattr(*bound)
    engine.tokenizer = never() if bound[0] is tokenizer else counts(77)
    await hang_up(gateway, engine, says("one two three"))
    assert (await gateway.record()).prompt_tokens == 4


async def test_a_stray_prompt_is_not_counted_in_place_of_the_messages(gateway, engine):
    engine.tokenizer = counts(77, asked := [])
    await hang_up(gateway, engine, says("Hello", prompt="x"))
    await gateway.records()
    assert [(path, sorted(body)) for path, body in asked] == [("/tokenize", ["messages", "model"])]


async def test_one_long_prompt_of_several_is_not_charged_for_each(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url, engine="llamacpp"))
    engine.reply, engine.tokenizer = answer(prompt=1000), counts(1004)
    await gateway.post("/v1/completions", {"model": "chat", "prompt": ["word " * 1000, "a", "b"]})
    record = await gateway.record()
    assert (record.outcome, record.prompt_tokens, record.estimated) == ("completed", 1002, True)


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        ({"prompt": [[1, 2, 3], [4]]}, 4),
        ({"input": "one two", "instructions": "three", "metadata": {"note": "not for the model"}}, 3),
        ({"input": [{"type": "input_image", "image_url": "data:image/png;base64,AAAA BBBB"}]}, 0),
        ({"messages": [{"content": [{"source": {"type": "base64", "data": "AAAA BBBB"}}]}]}, 0),
        ({"messages": [{"content": [{"source": {"type": "text", "data": "one two"}}]}]}, 2),
        ({"tools": [{"one two three": {}}]}, 6),
        ({"prompt": "你好世界"}, 2),
    ],
)
def test_a_guess_covers_what_reaches_the_model_and_nothing_else(body, tokens):
    assert prompt_of(body).guess() == tokens


def test_a_long_text_is_guessed_from_samples_of_all_of_it():
    assert 90_000 < prompt_of({"prompt": " " * 500_000 + "word " * 100_000}).guess() < 105_000


def test_a_models_rate_is_one_that_most_of_its_requests_beat():
    rates = TokenRates()
    for rate in (100, 10, 90, 80, 12, 70, 11, 60):
        rates.learn("chat", rate)
    assert rates.of("chat") == 12
