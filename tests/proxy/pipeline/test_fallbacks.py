"""The model "chat" falls back to "spare", which is in another pool and costs twice as much."""

import asyncio
from types import SimpleNamespace

import pytest

from accounts.models import Team
from accounts.services import restrictions
from llmflow.core.db.queries import run_query
from proxy.engines.breaker import Cause
from tests.support.accounts import OPERATOR
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import DONE, after, delta, error, hang_up, never, stream, usage
from tests.support.gateway import CHAT
from tests.support.redis import redis_server  # noqa: F401 - a fixture.
from tests.support.usage import put_budget

SPARE_COST = 10 * 1000 + 3 * 20_000


@pytest.fixture
async def site(start_gateway, start_engine):
    site = SimpleNamespace(main=await start_engine(), spare=await start_engine())

    async def start(*more, own='fallbacks = ["spare"]', spare="", upstream="max_active = 1"):
        chat = model(site.main.url, extra=own, upstream=upstream)
        other = model(site.spare.url, name="spare", pool="other", extra=spare)
        other = other.replace("output_per_mtok = 10", "output_per_mtok = 20").replace("smollm2", "spare-1")
        site.gateway = await start_gateway(pool(capacity=1), pool("other"), chat, other, *more)
        return site.gateway

    def take_down(engine):
        engine.health_status = 503
        health = site.gateway.gateway.cluster.servers[engine.url].health
        health.breaker.open(Cause.FAILING, health.clock())
        health.check_failed()

    site.start, site.take_down = start, take_down
    return site


async def allow(*models):
    await run_query(lambda: restrictions.set_models(OPERATOR, Team.objects.get(name="nlp"), list(models)))


async def test_it_is_limited_billed_recorded_and_named_as_what_ran(site):
    own = 'fallbacks = ["spare"]\nmax_output_tokens = 5'
    gateway = await site.start(own=own, spare="max_output_tokens = 50")
    site.take_down(site.main)
    reply = await gateway.chat(max_tokens=40, key=await gateway.new_key(rpm=1, max_inflight=1))
    assert (reply.status, reply.json()["model"], reply.headers["x-llmflow-fallback"]) == (
        200,
        "spare",
        "spare",
    )
    sent = site.spare.received[0].body
    assert (sent["model"], sent["max_tokens"], "cache_salt" in sent) == ("spare-1", 40, True)
    record = await gateway.record()
    assert (record.model, record.pool, record.cost) == ("spare", "other", SPARE_COST)
    assert gateway.metric("llmflow_fallbacks_total", model="chat", fallback="spare") == 1


async def test_a_waiting_stream_stays_while_its_model_is_busy_and_goes_once_it_is_down(site):
    gateway = await site.start()
    site.main.reply = never()
    gateway.chat()
    await eventually(lambda: site.main.running)
    waiter = gateway.chat(stream=True)
    await eventually(lambda: gateway.metric("llmflow_queue_depth"))
    assert site.spare.received == []
    site.take_down(site.main)
    await waiter
    assert {event["model"] for event in waiter.events[:-1]} == {"spare"}
    assert waiter.headers["x-llmflow-fallback"] == "spare"


@pytest.mark.parametrize("with_redis", [False, True])
async def test_when_the_server_dies_before_the_breaker_opens_the_hold_moves_to_the_fallback(
    site, request, with_redis
):
    gateway = await site.start(request.getfixturevalue("redis_server").hcl if with_redis else "")
    # Any hold fills either, so the first model's must be gone before the second's is placed.
    await put_budget(gateway, 1e-6)
    await put_budget(gateway, 1e-6, model="chat")
    await site.main.stop()
    site.spare.reply = after(gate := asyncio.Event())
    reply = gateway.chat(max_tokens=100)
    await eventually(lambda: site.spare.running or reply.status)
    assert [
        cap.budget.model
        for cap in gateway.gateway.counters.held_on(site.spare.received[0].headers["x-request-id"])
    ] == [""]
    gate.set()
    assert (await reply).status == 200
    assert (await gateway.record()).cost == SPARE_COST


async def test_the_fallbacks_own_budget_binds(site):
    gateway = await site.start()
    await put_budget(gateway, 1e-6, model="spare")
    site.take_down(site.main)
    first, second = await gateway.chat(), await gateway.chat()
    assert (first.status, second.error["code"], len(site.spare.received)) == (200, "insufficient_quota", 1)


async def test_a_caller_who_may_not_use_the_fallback_neither_gets_it_nor_hears_of_it(site):
    gateway = await site.start()
    await allow("chat")
    site.take_down(site.main)
    reply = await gateway.chat()
    assert (reply.error["code"], site.spare.received) == ("no_healthy_upstream", [])
    assert b"spare" not in reply.body + (await gateway.get("/v1/models")).body


async def test_a_right_that_was_lost_while_waiting_is_not_used(site):
    gateway = await site.start()
    site.main.reply = never()
    gateway.chat()
    await eventually(lambda: site.main.running)
    waiter = gateway.chat()
    await eventually(lambda: gateway.metric("llmflow_queue_depth"))
    await allow("chat")
    await gateway.gateway.open_requests.after_change.run_once()
    site.take_down(site.main)
    assert ((await waiter).status, site.spare.received) == (404, [])


async def test_models_that_name_each_other_end_in_one_refusal(site):
    gateway = await site.start(spare='fallbacks = ["chat"]')
    await site.main.stop(), await site.spare.stop()
    assert (await gateway.chat()).status in (502, 503)
    assert gateway.metric("llmflow_fallbacks_total") == 1
    assert (await gateway.record()).cost == 0


async def test_those_that_are_retired_of_another_kind_or_refuse_the_request_are_passed_over(site):
    unfit = {"old": 'retires_at = "2020-01-01"', "embed": 'kind = "embedding"', "strict": "max_logprobs = 1"}
    others = [model(site.spare.url, name=name, pool="other", extra=extra) for name, extra in unfit.items()]
    gateway = await site.start(*others, own='fallbacks = ["old", "embed", "strict", "spare"]')
    site.take_down(site.main)
    assert (await gateway.chat(top_logprobs=5)).json()["model"] == "spare"


async def test_what_belongs_to_one_model_never_goes_to_another(site):
    gateway = await site.start()
    site.take_down(site.main)
    calls = [
        ("/v1/embeddings", {"input": "Hi"}),
        ("/v1/score", {"text_1": "a", "text_2": "b"}),
        ("/tokenize", {"prompt": "Hi"}),
        ("/v1/messages/count_tokens", CHAT),
        ("/v1/completions", {"prompt": [[1, 2]]}),
        ("/v1/chat/completions", CHAT | {"logit_bias": {"7": 100}}),
        ("/models/chat/v1/chat/completions", CHAT),
    ]
    codes = [(await gateway.post(path, {"model": "chat", **body})).error["code"] for path, body in calls]
    assert (set(codes), site.spare.received) == ({"no_healthy_upstream"}, [])


async def test_an_answer_that_has_begun_is_never_finished_by_another_model(site):
    gateway = await site.start()
    site.main.reply = hang_up(delta("One ", counts=usage(10, 1)), dies := asyncio.Event())
    reply = gateway.chat(stream=True)
    await reply.until(b"One ")
    site.take_down(site.main)
    dies.set()
    assert ((await reply).error["code"], site.spare.received) == ("upstream_unreachable", [])


async def test_a_responses_stream_that_has_named_its_model_stays_with_it(site):
    gateway = await site.start('limits { heartbeat = "10ms" }')
    site.main.reply = hang_up(b":\n\n", dies := asyncio.Event())
    site.spare.reply = stream(DONE)
    reply = gateway.post("/v1/responses", {"model": "chat", "input": "Hi", "stream": True})
    await reply.until(b"response.created")
    site.take_down(site.main)
    dies.set()
    assert ((await reply).events[-1]["type"], site.spare.received) == ("response.failed", [])


async def test_an_error_of_a_server_that_is_in_service_is_no_outage(site):
    gateway = await site.start()
    site.main.reply = error(500)
    assert ((await gateway.chat()).status, site.spare.received) == (502, [])


async def test_a_request_that_breaks_engines_breaks_two_at_most(site):
    gateway = await site.start(
        "retries = 0", model(site.spare.url, name="third", pool="other"), own='fallbacks = ["spare", "third"]'
    )
    site.main.reply = site.spare.reply = hang_up()
    reply = await gateway.chat()
    assert (reply.headers["x-should-retry"], len(site.main.received + site.spare.received)) == ("false", 2)


async def test_a_model_that_no_server_has_joined_falls_back(start_gateway, engine, tmp_path):
    (tmp_path / "join.token").write_text("j" * 40)
    join = 'fallbacks = ["spare"]\njoin {\ntoken_file = "join.token"\nnetworks = ["127.0.0.0/8"]\n}'
    models = model(pool="jobs", extra=join), model(engine.url, name="spare")
    gateway = await start_gateway('pool "jobs" {}', pool(), *models)
    assert (await gateway.chat()).json()["model"] == "spare"
