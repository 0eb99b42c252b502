"""A key's limits, tags, estimates and metrics, as a client meets them."""

import asyncio
import re

import pytest

from budgets.models import Rollup
from llmflow.core.db.queries import run_query
from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool
from tests.support.engine import answer, delta, never, stream, usage
from tests.support.usage import put_budget


async def test_limits_show_in_the_headers_and_a_refusal_says_when_to_retry(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url), clock=Clock())
    key = await gateway.new_key(rpm=2, tpm=1000)
    first, _, third = [await gateway.chat(key=key) for _ in range(3)]
    assert [first.headers[f"x-ratelimit-{name}-requests"] for name in ("limit", "remaining", "reset")] == [
        "2",
        "1",
        "30s",
    ]
    assert (third.status, third.error["code"], third.headers["retry-after"]) == (
        429,
        "rate_limit_exceeded",
        "30",
    )
    assert third.headers["x-ratelimit-remaining-tokens"] == str(1000 - 2 * 13)


async def test_aborted_streams_give_their_places_back(gateway, engine):
    engine.reply = stream(delta("word"), asyncio.Event())
    key = await gateway.new_key(max_inflight=2)
    running = [gateway.chat(key=key, stream=True) for _ in range(2)]
    await eventually(lambda: engine.running == 2)
    assert "max_inflight" in (await gateway.chat(key=key)).error["message"]
    for reply in running:
        await reply.disconnect()
    engine.reply = answer()
    assert (await gateway.chat(key=key)).status == 200


async def test_only_allowed_tags_are_recorded(start_gateway, engine):
    gateway = await start_gateway(
        pool(), model(engine.url), 'tags {\nheader = "X-Tags"\nallowed = ["a", "b"]\n}'
    )
    assert (await gateway.chat(headers={"x-tags": "b, a,,b"})).status == 200
    refused = await gateway.chat(headers={"x-tags": "a,c"})
    assert (refused.status, re.findall(r"\b[bc]\b", refused.error["message"])) == (400, ["c"])
    assert [record.tags for record in await gateway.records()] == ["a,b", ""]


@pytest.mark.parametrize("counted", [True, False])
async def test_a_stream_left_after_fifty_deltas_is_billed_for_them(gateway, engine, counted):
    deltas = [delta("word", counts=usage(10, number + 1) if counted else None) for number in range(50)]
    engine.reply = stream(*deltas, asyncio.Event())
    reply = gateway.chat(stream=True)
    await reply.until(b"word", 50)
    await reply.disconnect()
    record = await gateway.record()
    assert (record.outcome, record.estimated) == ("aborted", not counted)
    assert record.completion_tokens == 50
    assert 500_000 < record.cost < 530_000


@pytest.mark.parametrize(("max_tokens", "billed"), [(1000, 10), (5, 5), (0, 1)])
async def test_an_abandoned_plain_request_is_billed_by_its_run_time(
    start_gateway, engine, max_tokens, billed
):
    gateway = await start_gateway(pool(), model(engine.url), clock=(clock := Clock()))
    engine.reply = never()
    reply = gateway.chat(max_tokens=max_tokens)
    await eventually(lambda: engine.running)
    clock.advance(2)
    await reply.disconnect()
    record = await gateway.record()
    assert (record.estimated, record.completion_tokens, record.cost // 10_000) == (True, billed, billed)


@pytest.mark.parametrize(
    ("fields", "extra", "tokens"),
    [
        ({}, "", 4096),
        ({"echo": True}, "", 131_072),
        ({"n": 2, "echo": True}, "context_length = 9000", 18_000),
        ({"stream": True, "n": 2}, "context_length = 9000", 2 * 4096),
        ({"stream": True}, "max_output_tokens = 9000", 4096),
        ({"stream": True, "max_tokens": 9000}, "", 9000),
        ({"max_tokens": 500, "n": 2}, "", 1000),
        ({"max_tokens": 9000}, "context_length = 700", 700),
    ],
)
async def test_a_hold_covers_the_most_that_could_be_generated(start_gateway, engine, fields, extra, tokens):
    gateway = await start_gateway(pool(), model(engine.url, extra=extra))
    engine.reply = never()
    await put_budget(gateway, 1)
    gateway.chat(**fields)
    await eventually(lambda: engine.running)
    (budget,) = (await gateway.get("/v1/usage")).json()["budgets"]
    assert 150_000 < budget["held"] * 1e9 - tokens * 10_000 < 300_000


@pytest.mark.parametrize(("fields", "billed"), [({}, 1), ({"stop": ["a b c d e f g h"] * 3}, 1 + 10 * 5)])
async def test_a_silence_that_the_client_can_cause_is_billed(start_gateway, engine, fields, billed):
    gateway = await start_gateway(pool(), model(engine.url), clock=(clock := Clock()))
    engine.reply = stream(delta("word", counts=usage(10, 1)), asyncio.Event())
    reply = gateway.chat(stream=True, **fields)
    await reply.until(b"word")
    clock.advance(2)
    await gateway.gateway.unrecorded.note_progress()
    clock.advance(10)
    await reply.disconnect()
    assert (await gateway.record()).completion_tokens == billed


async def test_a_plain_request_whose_key_is_revoked_as_it_runs_is_billed(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url), clock=(clock := Clock()))
    key_id, engine.reply = (await gateway.get("/v1/usage")).json()["key"], never()
    reply = gateway.chat()
    await eventually(lambda: engine.running)
    clock.advance(2)
    await gateway.admin("DELETE", f"keys/{key_id}")
    assert (await reply).status == 401
    record = await gateway.record()
    assert (record.outcome, record.status, record.completion_tokens) == ("aborted", 401, 10)


async def test_metrics_count_requests_tokens_cost_and_refusals(gateway):
    await put_budget(gateway, 0.00001)
    await gateway.chat()
    await gateway.chat()
    await gateway.records()
    assert gateway.metric("llmflow_requests_total", team="nlp", outcome="completed") == 1
    assert gateway.metric("llmflow_tokens_total", kind="prompt") == 10
    assert gateway.metric("llmflow_gpu_hours_total", org="north") == 0.00004
    assert gateway.metric("llmflow_denied_total", reason="insufficient_quota") == 1
    assert gateway.metric("llmflow_accounting_written_total") == 2


async def test_a_request_can_be_looked_up_by_its_id(gateway):
    await put_budget(gateway, 0.00001)
    ids = [(await gateway.chat()).headers["x-request-id"] for _ in range(2)]
    await gateway.records()
    ran, refused = [(await gateway.admin("GET", f"requests/{id}")).json() for id in ids]
    assert (ran["upstream"], ran["priority"], ran["gpu_hours"]) == ("gpu1", 0, 0.00004)
    assert (refused["outcome"], "team nlp" in refused["error_message"]) == ("refused", True)


@pytest.mark.parametrize(
    ("limit", "reply"), [('max_request_duration = "200ms"', never()), ("max_response_bytes = 100", answer())]
)
async def test_an_answer_stopped_by_a_limit_is_free_but_counts_as_usage(start_gateway, engine, limit, reply):
    gateway = await start_gateway(pool(), model(engine.url), f"limits {{ {limit} }}")
    engine.reply = reply
    await gateway.chat()
    record = await gateway.record()
    assert (record.outcome, record.cost) == ("failed", 0)
    assert gateway.metric("llmflow_fairshare_usage") > 0


async def test_a_request_behind_a_large_advance_is_told_to_come_back_soon(gateway, engine):
    key, engine.reply = await gateway.new_key(tpm=100), never()
    gateway.chat(key=key, max_tokens=10**7)
    await eventually(lambda: engine.running)
    refused = await gateway.chat(key=key)
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")


@pytest.mark.parametrize(
    ("asked", "kept"), [("gpt-nope", "gpt-nope"), ("x\0" * 500, "x" * 64), ("llmf-secret", "llmf-")]
)
async def test_an_unknown_models_name_is_in_its_record_and_in_no_rollup_or_label(gateway, asked, kept):
    assert (await gateway.chat(model=asked)).status == 404
    assert (await gateway.record()).model == kept
    assert await run_query(lambda: set(Rollup.objects.values_list("model", "refused_requests"))) == {("", 1)}
    assert gateway.metric("llmflow_requests_total", model="") == 1
