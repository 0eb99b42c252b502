"""Budgets and rate limits against bursts, edits and floods, in one process and with Redis."""

import asyncio
import json

import pytest
from aiohttp import web

from accounts.actor import Actor
from accounts.models import Team, User
from accounts.services import keys, restrictions
from llmflow.core.db.queries import run_query
from proxy.http.request import AsgiRequest
from proxy.limits import refused_bodies
from tests.support.accounts import OPERATOR
from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool
from tests.support.engine import DONE, after, answer, delta, event, never, usage
from tests.support.gateway import CHAT
from tests.support.redis import running_redis
from tests.support.usage import put_budget

# A small step keeps the answers short.
STEP, CONTEXT, LENGTH = 64, 512, 400
# In nano-GPU-hours.
PROMPT_COST, TOKEN_COST = 10_000, 10_000
ANSWER_COST = PROMPT_COST + LENGTH * TOKEN_COST
ASKED = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"model": "chat", "prompt": "Hello"},
    "/v1/responses": {"model": "chat", "input": "Hello"},
}


@pytest.fixture(autouse=True)
def _small_step(monkeypatch):
    monkeypatch.setattr("proxy.limits.estimates.STEP_TOKENS", STEP)


@pytest.fixture
def start(start_gateway, engine):
    chat = model(engine.url, extra=f"context_length = {CONTEXT}")
    return lambda *parts, **options: start_gateway(pool(capacity=64), chat, *parts, **options)


@pytest.fixture
def redis(tmp_path):
    with running_redis(tmp_path / "redis") as server:
        yield server


@pytest.fixture(params=["local", pytest.param("redis", marks=pytest.mark.long)])
def shared(request):
    return request.getfixturevalue("redis").hcl if request.param == "redis" else ""


def named(kind, **fields):
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


def generating(midway=None, length=LENGTH, text="a", in_step_with=None):
    """Makes so many tokens for each choice, a few at a time. A stream waits for `midway` after the first.

    In step with a gateway, it waits for that one's Redis too. Otherwise many tokens could gather behind a
    slow top-up, and be read at once.
    """

    async def reply(request):
        body = await request.json()
        choices, is_responses = body.get("n", 1), request.path == "/v1/responses"
        whole = {"usage": {"input_tokens": 10, "output_tokens": length}}
        if not body.get("stream"):
            return web.json_response(whole) if is_responses else await answer(10, choices * length)(request)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for made in range(1, length + 1):
            for index in range(choices):
                chunk = delta("word", counts=usage(10, made), index=index)
                await response.write(
                    named("response.output_text.delta", delta=text) if is_responses else chunk
                )
            if made == 1 and midway:
                await midway.wait()
            if made % 2 == 0:
                await asyncio.sleep(0)
                if in_step_with:
                    await in_step_with.gateway.counters.settled()
        ending = event({"choices": [], "usage": usage(10, choices * length)}) + DONE
        await response.write(named("response.completed", response=whole) if is_responses else ending)
        return response

    return reply


async def burst(gateway, engine, count, path="/v1/chat/completions", key=None, **fields):
    """No answer begins until every request is running or refused."""
    engine.reply = after(gate := asyncio.Event(), generating())
    replies = [gateway.post(path, ASKED[path] | fields, key=key) for _ in range(count)]
    await eventually(lambda: engine.running + sum(reply.task.done() for reply in replies) == count)
    gate.set()
    return await asyncio.gather(*replies)


@pytest.mark.parametrize("limit", ["budget", "tpm"])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {}),
        ("/v1/chat/completions", {"stream": True}),
        ("/v1/completions", {"n": 2, "stream": True}),
        pytest.param("/v1/completions", {"n": 2}, marks=pytest.mark.long),
        pytest.param("/v1/responses", {}, marks=pytest.mark.long),
        pytest.param("/v1/responses", {"stream": True}, marks=pytest.mark.long),
    ],
)
async def test_a_burst_with_no_max_tokens_passes_a_limit_by_one_request_at_most(
    shared, start, engine, limit, path, fields
):
    gateway, choices = await start(shared, clock=Clock()), fields.get("n", 1)
    key = await gateway.new_key(tpm=1200 if limit == "tpm" else None)
    if limit == "budget":
        await put_budget(gateway, 1200 * TOKEN_COST / 1e9)
    await burst(gateway, engine, 20, path, key, **fields)
    records = await gateway.records()
    assert engine.most_running > 1
    assert choices * LENGTH <= sum(row.completion_tokens or 0 for row in records) <= 1200 + choices * LENGTH
    assert "completed" in {row.outcome for row in records}


async def test_an_ample_budget_and_tpm_cut_no_stream_and_keep_nothing(shared, start, engine):
    gateway = await start(shared)
    key = await gateway.new_key(tpm=4 * CONTEXT + 1000)
    await put_budget(gateway, 4.5 * ANSWER_COST / 1e9)
    replies = await burst(gateway, engine, 4, key=key, stream=True)
    assert [reply.events[-1] for reply in replies] == ["[DONE]"] * 4
    (budget,) = (await gateway.get("/v1/usage", key=key)).json()["budgets"]
    assert (budget["spent"], budget["held"]) == (4 * ANSWER_COST / 1e9, 0)


async def test_a_stream_that_cannot_top_up_says_why_and_pays_for_what_it_got(shared, start, engine):
    gateway = await start(shared)
    engine.reply = generating(midway := asyncio.Event(), in_step_with=gateway)
    await put_budget(gateway, 1)
    reply = gateway.chat(stream=True)
    await reply.until(b"word")
    await put_budget(gateway, 0)
    await gateway.get("/v1/usage")
    midway.set()
    await reply
    record, got = await gateway.record(), reply.body.count(b"word")
    assert reply.error["code"] == "insufficient_quota"
    assert "cut short. The budget of team nlp is spent" in reply.error["message"]
    assert STEP // 2 < got <= STEP
    assert (record.outcome, record.cost) == ("partial", PROMPT_COST + got * TOKEN_COST)


@pytest.mark.parametrize("limit", ["budget", "tpm"])
@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", pytest.param("/v1/responses", marks=pytest.mark.long)]
)
async def test_plain_requests_with_no_max_tokens_run_together_under_a_limit_below_one_context(
    start, engine, limit, path
):
    gateway, engine.reply = await start(clock=Clock()), after(gate := asyncio.Event(), generating(length=9))
    key = await gateway.new_key(tpm=CONTEXT - 1 if limit == "tpm" else None)
    if limit == "budget":
        await put_budget(gateway, (CONTEXT - 1) * TOKEN_COST / 1e9)
    replies = [gateway.post(path, ASKED[path], key=key) for _ in range(2)]
    await eventually(lambda: engine.running == 2)
    gate.set()
    assert [(reply.status, "usage" in reply.json()) for reply in await asyncio.gather(*replies)] == [
        (200, True)
    ] * 2


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses"])
async def test_a_plain_request_that_cannot_top_up_gets_the_refusal_and_pays(shared, start, engine, path):
    gateway = await start(shared, "spent_budget_status = 402")
    engine.reply = generating(midway := asyncio.Event(), in_step_with=gateway)
    await put_budget(gateway, 1)
    reply = gateway.post(path, ASKED[path])
    await eventually(lambda: engine.running)
    await put_budget(gateway, 0)
    await gateway.get("/v1/usage")
    midway.set()
    assert ((await reply).status, reply.json()["error"]["code"]) == (402, "insufficient_quota")
    record = await gateway.record()
    assert (record.outcome, record.streamed, record.cost > 0) == ("partial", False, True)
    assert STEP // 2 < record.completion_tokens <= STEP


async def test_a_response_with_many_tokens_in_each_event_stays_within_its_hold(start, engine):
    gateway, engine.reply = await start(), generating(midway := asyncio.Event(), text="a a ")
    await put_budget(gateway, 1)
    reply = gateway.post("/v1/responses", ASKED["/v1/responses"] | {"stream": True})
    await reply.until(b"a a ")
    await put_budget(gateway, 0)
    await gateway.get("/v1/usage")
    midway.set()
    assert 0 < (await reply).body.count(b"a a ") * len("a a ") <= STEP


async def test_a_stream_that_waited_while_its_budget_was_set_holds_its_whole_context(start_gateway, engine):
    chat = model(engine.url, extra=f"context_length = {CONTEXT}", upstream="max_active = 1")
    gateway = await start_gateway(pool(capacity=1), chat)
    engine.reply = never()
    first = gateway.chat()
    await eventually(lambda: engine.running)
    gateway.chat(stream=True)
    await eventually(lambda: gateway.gateway.ledger.spool.reserved == 2)
    await put_budget(gateway, 1)
    await gateway.get("/v1/usage")
    await first.disconnect()
    await eventually(lambda: len(engine.received) == 2)
    assert (await gateway.get("/v1/usage")).json()["budgets"][0]["held"] >= CONTEXT * TOKEN_COST / 1e9


async def test_a_stream_that_could_hide_all_its_output_holds_its_whole_context(start, engine):
    gateway, engine.reply = await start(), never()
    await put_budget(gateway, 1)
    gateway.chat(stream=True, logit_bias={"0": 100})
    await eventually(lambda: engine.running)
    assert (await gateway.get("/v1/usage")).json()["budgets"][0]["held"] >= CONTEXT * TOKEN_COST / 1e9


@pytest.mark.long
async def test_without_redis_a_stream_goes_as_far_as_its_hold(redis, start, engine):
    gateway, engine.reply = await start(redis.hcl), generating(midway := asyncio.Event())
    await put_budget(gateway, 1)
    reply = gateway.chat(stream=True)
    await reply.until(b"word")
    redis.stop()
    await eventually(lambda: not gateway.gateway.redis.is_ready)
    midway.set()
    assert (await reply).error["code"] == "redis_unavailable"
    assert STEP // 2 < reply.body.count(b"word") <= STEP


def member_of_capped_team(**limits):
    team, ada = Team.objects.get(name="nlp"), User.objects.create(name="ada")
    ada.bindings.create(role="member", team=team)
    restrictions.set_member_limits(OPERATOR, team, **limits)
    return team, ada


@pytest.mark.parametrize("trick", ["edit", "new key"])
@pytest.mark.parametrize(("limit", "cap", "served"), [("rpm", 5, 5), ("tpm", 100, 1)])
async def test_a_member_cannot_refill_their_limits(start, engine, trick, limit, cap, served):
    gateway, engine.reply = await start(clock=Clock()), answer(completion=LENGTH)
    team, ada = await run_query(lambda: member_of_capped_team(**{limit: cap}))
    member = await run_query(Actor.for_user, ada, "api")
    key, secret = await run_query(lambda: keys.create_key(member, team=team))

    def play(key, secret, value):
        if trick == "edit":
            keys.edit_key(member, key, **{limit: value})
            return key, secret
        keys.revoke_key(member, key)
        return keys.create_key(member, team=team)

    statuses = []
    for value in (1, cap, 1, cap):
        statuses += [(await gateway.chat(key=secret)).status for _ in range(3)]
        key, secret = await run_query(play, key, secret, value)
    assert (statuses.count(200), statuses.count(429)) == (served, 12 - served)


async def test_a_limit_that_an_admin_gave_one_key_is_apart_and_cannot_be_refilled_either(start):
    gateway = await start(clock=Clock())
    team, ada = await run_query(lambda: member_of_capped_team(rpm=1))
    member = await run_query(Actor.for_user, ada, "api")
    key, secret = await run_query(lambda: keys.create_key(OPERATOR, team=team, owner=ada, rpm=3))
    statuses = []
    for rpm in (1, 3, 1, 3):
        statuses += [(await gateway.chat(key=secret)).status for _ in range(2)]
        await run_query(lambda rpm=rpm: keys.edit_key(member, key, rpm=rpm))
    assert statuses.count(200) == 3
    assert (await gateway.chat(key=await gateway.new_key(owner=ada))).status == 200


@pytest.fixture
def bodies_read(monkeypatch):
    read, read_body = [], AsgiRequest.read_body

    def counting(request, *arguments):
        read.append(request.id)
        return read_body(request, *arguments)

    monkeypatch.setattr(AsgiRequest, "read_body", counting)
    return read


@pytest.mark.parametrize("limit", ["rpm", "tpm", "max_inflight", "budget"])
async def test_a_key_known_to_be_over_a_limit_is_refused_unread(
    shared, start, engine, bodies_read, monkeypatch, limit
):
    gateway = await start(shared, clock=Clock())
    key = await gateway.new_key(**({} if limit == "budget" else {limit: 1}))
    if limit == "budget":
        await put_budget(gateway, 0)
    engine.reply = never() if limit == "max_inflight" else answer()
    first = gateway.chat(key=key)
    await eventually(lambda: engine.running or first.task.done())
    if shared:
        # Only Redis can tell what the first has left of the tokens.
        await gateway.chat(key=key)
    bodies_read.clear()
    monkeypatch.setattr(gateway.gateway.counters, "admit", None)
    reply = await gateway.chat(key=key)
    assert (reply.status, limit in reply.error["message"], bodies_read) == (429, True, [])
    assert "retry-after" in reply.headers


async def test_a_budget_on_one_model_refuses_nothing_unread(start, bodies_read):
    gateway = await start()
    await put_budget(gateway, 0, model="chat")
    assert [(await gateway.chat(model=name)).status for name in ("chat", "other")] == [429, 404]


async def test_bodies_that_are_refused_use_up_an_allowance(start, bodies_read, monkeypatch):
    monkeypatch.setattr(refused_bodies, "ALLOWANCE_BYTES", 2 * refused_bodies.MIB)
    gateway = await start(clock=(clock := Clock()))
    broken = json.dumps(CHAT).encode()[:-1].ljust(refused_bodies.MIB)
    replies = [await gateway.post("/v1/chat/completions", broken) for _ in range(4)]
    assert ([reply.status for reply in replies], len(bodies_read)) == ([400, 400, 429, 429], 2)
    assert (await gateway.chat(key=await gateway.new_key())).status == 200
    clock.advance(int(replies[-1].headers["retry-after"]))
    assert (await gateway.chat()).status == 200


async def test_small_requests_that_wait_out_a_rate_limit_do_not_use_up_the_allowance(start, monkeypatch):
    monkeypatch.setattr(refused_bodies, "ALLOWANCE_BYTES", 2 * refused_bodies.LEAST_BYTES)
    gateway = await start(clock=Clock())
    key = await gateway.new_key(tpm=100)
    replies = [await gateway.chat(key=key, max_tokens=tokens) for tokens in (3, 100, 100, 100, 3)]
    assert [reply.status for reply in replies] == [200, 429, 429, 429, 200]


@pytest.mark.long
async def test_a_real_llama_servers_stream_tops_up_until_its_budget_is_barred(start_gateway, llama_server):
    gateway = await start_gateway(pool(capacity=2), model(llama_server, engine="llamacpp"))
    await put_budget(gateway, 1)
    reply = gateway.chat(stream=True, ignore_eos=True)
    while reply.body.count(b"\n\n") <= STEP + 8:
        assert not reply.task.done(), reply.body[-500:]
        await asyncio.sleep(0.01)
    await put_budget(gateway, 0)
    assert (await reply).error["code"] == "insufficient_quota"
    record = await gateway.record()
    assert (record.outcome, record.estimated) == ("partial", False)
    assert STEP + 8 <= record.completion_tokens <= 3 * STEP
