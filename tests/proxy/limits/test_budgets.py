import asyncio
import threading
from datetime import UTC, datetime, timedelta

import pytest
from django.db import OperationalError
from django.db.backends.utils import CursorWrapper

from accounts.models import Project, Team, User
from budgets.ledger.store import store
from budgets.reports.scope_spend import budgets_on
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool
from tests.support.engine import after, answer, error, never
from tests.support.usage import put_budget, record

# Of the engine's usual answer, in GPU-hours.
COST = 0.00004


@pytest.fixture
def travel(time_machine):
    return lambda text: time_machine.move_to(datetime.fromisoformat(text).replace(tzinfo=UTC))


@pytest.fixture
async def roomy(start_gateway, engine):
    return await start_gateway(pool(capacity=64), model(engine.url))


async def balance(gateway):
    (budget,) = (await gateway.get("/v1/usage")).json()["budgets"]
    return budget["spent"], budget["held"]


async def test_a_spent_budget_tells_an_sdk_not_to_retry_and_when_it_resets(travel, gateway, engine):
    travel("2027-03-31T23:00")
    await put_budget(gateway, COST)
    assert (await gateway.chat()).status == 200
    reply = await gateway.chat()
    assert (reply.status, reply.error["code"], reply.error["type"]) == (429, *["insufficient_quota"] * 2)
    assert "team nlp" in reply.error["message"]
    assert "2027-04-01T00:00:00Z" in reply.error["message"]
    assert reply.headers["x-should-retry"] == "false"
    assert 3500 < int(reply.headers["retry-after"]) <= 3600
    assert len(engine.received) == 1
    assert [(row.outcome, row.cost) for row in await gateway.records()] == [
        ("completed", 40_000),
        ("refused", 0),
    ]


async def test_a_setting_makes_a_spent_budget_402_and_a_held_one_stays_429(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url), "spent_budget_status = 402")
    engine.reply = after(gate := asyncio.Event())
    await put_budget(gateway, COST)
    first = gateway.chat()
    await eventually(lambda: engine.running)
    assert (await gateway.chat()).status == 429
    gate.set()
    await first
    reply = await gateway.chat()
    assert (reply.status, reply.error["code"]) == (402, "insufficient_quota")


async def test_fifty_at_once_overshoot_by_one_request_at_most(roomy, engine):
    gate, limit, each = asyncio.Event(), 0.035, 10_010_000
    engine.reply = after(gate, answer(completion=1000))
    await put_budget(roomy, limit)
    replies = [roomy.chat(max_tokens=1000) for _ in range(50)]
    await eventually(lambda: engine.running + sum(reply.task.done() for reply in replies) == 50)
    gate.set()
    await asyncio.gather(*replies)
    assert limit * 1e9 <= sum(row.cost for row in await roomy.records()) < limit * 1e9 + each
    assert {reply.error["code"] for reply in replies if reply.status != 200} == {"budget_held"}


async def test_holds_show_apart_from_spend_refuse_retryably_and_are_released(gateway, engine):
    engine.reply = after(gate := asyncio.Event())
    await put_budget(gateway, 0.5)
    first = gateway.chat(max_tokens=100_000)
    await eventually(lambda: engine.running)
    spent, held = await balance(gateway)
    assert (spent, round(held, 2)) == (0, 1)
    second = await gateway.chat()
    assert (second.status, second.headers["x-should-retry"]) == (429, "true")
    gate.set()
    await first
    assert await balance(gateway) == (COST, 0)
    assert (await gateway.chat()).status == 200


async def test_a_hold_is_released_when_the_engine_fails_every_attempt(gateway, engine):
    engine.reply = error(500)
    await put_budget(gateway, 1)
    assert (await gateway.chat()).status >= 500
    assert await balance(gateway) == (0, 0)


async def test_a_hold_is_released_when_the_client_leaves(gateway, engine):
    engine.reply = never()
    await put_budget(gateway, 1)
    reply = gateway.chat()
    await eventually(lambda: engine.running)
    await reply.disconnect()
    assert await balance(gateway) == ((await gateway.record()).cost / 1e9, 0)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("org", "north"), ("project", "nlp/eval"), ("user", "nlp/ada"), ("tag", "grant"), ("key", "")],
)
async def test_every_scope_is_enforced_and_named(start_gateway, engine, kind, name):
    gateway = await start_gateway(
        pool(), model(engine.url), 'tags {\nheader = "X-Tags"\nallowed = ["grant"]\n}'
    )
    owner = await run_query(lambda: User.objects.create(name="ada"))
    project = await run_query(lambda: Project.objects.create(name="eval", team=Team.objects.get(name="nlp")))
    await run_query(lambda: owner.bindings.create(role="member", team=project.team))
    call = {"key": await gateway.new_key(owner=owner, project=project), "headers": {"x-tags": "grant"}}
    name = name or (await gateway.get("/v1/usage", **call)).json()["key"]
    await put_budget(gateway, 100)
    await put_budget(gateway, COST, kind, name)
    assert (await gateway.chat(**call)).status == 200
    assert f"{kind} {name}" in (await gateway.chat(**call)).error["message"]
    assert (await gateway.chat(key=await gateway.new_key("chem"))).status == 200


async def test_a_budget_on_one_model_covers_its_aliases_and_no_other_model(start_gateway, engine):
    models = model(engine.url, extra='aliases = ["default"]'), model(engine.url, name="other")
    gateway = await start_gateway(pool(), *models)
    await put_budget(gateway, COST, model="default")
    statuses = [(await gateway.chat(model=name)).status for name in ("other", "chat", "default", "other")]
    assert statuses == [200, 200, 429, 200]


async def test_a_new_budget_counts_this_period_only_and_what_is_still_in_the_spool(travel, gateway):
    travel("2027-03-01T12:00")
    await run_query(
        store, [record("2027-02-28T23:59:59", cost=50 * 10**9), record("2027-03-01T00:00", cost=7)]
    )
    await gateway.chat()
    await put_budget(gateway, 10)
    assert await balance(gateway) == (0.000040007, 0)


async def test_the_period_follows_the_clock_with_no_background_work(travel, gateway):
    travel("2027-03-10T23:59")
    await put_budget(gateway, COST, period="day")
    assert [(await gateway.chat()).status for _ in range(2)] == [200, 429]
    await gateway.gateway.jobs.stop()
    travel("2027-03-11T00:00")
    assert [(await gateway.chat()).status for _ in range(2)] == [200, 429]


async def test_an_increase_and_a_removal_act_on_the_next_request(time_machine, gateway):
    time_machine.move_to(now := datetime(2027, 3, 10, tzinfo=UTC))
    await put_budget(gateway, 0)
    assert (await gateway.chat()).status == 429
    increase = {"kind": "team", "name": "nlp", "amount": 1, "expires_at": "2027-03-10T01:00:00Z"}
    await gateway.admin("POST", "budgets/increase", increase)
    assert (await gateway.chat()).status == 200
    time_machine.move_to(now + timedelta(hours=1))
    assert (await gateway.chat()).status == 429
    await gateway.admin("DELETE", "budgets?kind=team&name=nlp")
    assert (await gateway.chat()).status == 200


async def test_a_request_that_ends_during_a_refresh_counts_once(gateway, engine, monkeypatch):
    reading, go_on = threading.Event(), threading.Event()

    def slow_budgets(scopes):
        reading.set()
        go_on.wait(10)
        return budgets_on(scopes)

    await gateway.chat()
    monkeypatch.setattr("proxy.limits.budgets.budgets_on", slow_budgets)
    engine.reply = after(gate := asyncio.Event())
    running = gateway.chat()
    await eventually(lambda: engine.running)
    await put_budget(gateway, 1)
    await eventually(reading.is_set)
    # It ends while the new budget is being read, so only the ledger can tell that budget of it.
    gate.set()
    await running
    go_on.set()
    await eventually(lambda: gateway.gateway.budgets.caps(["team:nlp"], None, 0))
    assert await balance(gateway) == (2 * COST, 0)
    await gateway.gateway.budgets.refresh()
    assert await balance(gateway) == (2 * COST, 0)


async def test_enforcement_the_listing_and_the_report_agree_under_load_and_after_a_restart(
    start_gateway, engine
):
    parts = pool(capacity=64), model(engine.url), 'budget_refresh = "5ms"', "store { fail_closed = false }"
    gateway = await start_gateway(*parts)
    engine.reply = answer(prompt=13, completion=7, cached=3)
    await put_budget(gateway, 100)
    for done in range(1, 11):
        await asyncio.gather(*(gateway.chat(max_tokens=7) for _ in range(6)))
        assert await balance(gateway) == (done * 6 * 80_300 / 1e9, 0)
    gateway = await start_gateway(*parts)
    (listed,) = (await gateway.admin("GET", "budgets")).json()["data"]
    (reported,) = (await gateway.admin("GET", "spend?from=2000-01-01&to=2100-01-01")).json()["data"]
    assert listed["spent"] == reported["gpu_hours"] == (await balance(gateway))[0] == 0.004818


async def test_a_budgeted_request_needs_no_database(gateway, monkeypatch):
    await put_budget(gateway, 2 * COST)
    await gateway.chat()
    with monkeypatch.context() as patch:
        patch.setattr(CursorWrapper, "execute", database_down)
        assert [(await gateway.chat()).status for _ in range(2)] == [200, 429]


def database_down(*arguments):
    raise OperationalError("the database is down")


@pytest.mark.parametrize(("fail_closed", "status"), [("true", 503), ("false", 200)])
async def test_unreadable_budgets_fail_closed_after_three_periods(
    start_gateway, engine, monkeypatch, fail_closed, status
):
    settings = f"store {{ fail_closed = {fail_closed} }}", 'key_cache_ttl = "1h"'
    gateway = await start_gateway(pool(), model(engine.url), *settings, clock=(clock := Clock()))
    budgets = gateway.gateway.budgets
    with monkeypatch.context() as patch:
        patch.setattr("proxy.limits.budgets.changes_since", database_down)
        with pytest.raises(DatabaseUnavailable):
            await budgets.refresh()
        clock.advance(29)
        assert (await gateway.chat()).status == 200
        clock.advance(1)
        assert ((await gateway.chat()).status, (await gateway.get("/healthz")).status) == (status, status)
    await budgets.refresh()
    assert ((await gateway.chat()).status, (await gateway.get("/healthz")).status) == (200, 200)


async def test_a_key_sees_its_own_standing_but_not_its_organisations_amounts(travel, gateway):
    travel("2027-03-10T12:00")
    key = await gateway.new_key(rpm=5)
    await put_budget(gateway, 2, period="week")
    await put_budget(gateway, 9, "org", "north")
    await put_budget(gateway, 9, "team", "vision")
    await gateway.chat(key=key)
    await gateway.chat()
    await gateway.records()
    standing = (await gateway.get("/v1/usage", key=key)).json()
    assert standing["limits"] == {"rpm": 5, "tpm": None, "max_inflight": None}
    assert standing["spend"] == {"day": COST, "week": COST, "month": COST}
    assert [(b["name"], b["effective_limit"], b["spent"], b["resets_at"]) for b in standing["budgets"]] == [
        ("nlp", 2, 2 * COST, "2027-03-15T00:00:00Z"),
        ("north", None, None, "2027-04-01T00:00:00Z"),
    ]


async def test_only_so_many_may_ask_for_their_spend_at_once(start_gateway, monkeypatch):
    monkeypatch.setattr("proxy.limits.budgets.MAX_SPEND_QUERIES", 2)
    gateway = await start_gateway()
    assert (await gateway.get("/v1/usage")).status == 200
    replies = await asyncio.gather(*(gateway.get("/v1/usage") for _ in range(3)))
    assert [reply.status for reply in replies] == [200, 200, 503]


async def test_a_queued_request_holds_nothing_and_is_checked_again_at_dispatch(start_gateway, engine):
    gateway = await start_gateway(pool(capacity=1), model(engine.url, upstream="max_active = 1"))
    engine.reply = after(gate := asyncio.Event(), answer(completion=2000))
    await put_budget(gateway, 0.02)
    first = gateway.chat(max_tokens=1000)
    await eventually(lambda: engine.running)
    alone = await balance(gateway)
    queued = gateway.chat(max_tokens=1000)
    await eventually(lambda: gateway.gateway.ledger.spool.reserved == 2)
    assert await balance(gateway) == alone
    gate.set()
    assert ((await first).status, (await queued).error["code"]) == (200, "insufficient_quota")
    assert len(engine.received) == 1
