"""Grants, labels, defaults, adjustments and the billing zone, as a client meets them."""

import asyncio
from datetime import date, datetime

import pytest
from django.db.models import Sum

from accounts import audit
from accounts.models import Team, User
from accounts.services.base import locked_as
from budgets.ledger.adjustments import store_adjustments
from budgets.models import Adjustment, Rollup, ScopeSpend, TeamRollup
from llmflow.core.db.queries import run_query
from proxy import runtime
from tests.proxy.pipeline.test_spending import STEP, generating
from tests.support.accounts import OPERATOR
from tests.support.clock import eventually
from tests.support.configuration import BASE, model, pool, write_config
from tests.support.engine import after, answer
from tests.support.redis import running_redis
from tests.support.usage import put_budget

# Of the engine's usual answer, in GPU-hours and in nano-GPU-hours.
COST, NANO_COST = 0.00004, 40_000


@pytest.fixture
def travel(time_machine):
    return lambda text: time_machine.move_to(datetime.fromisoformat(text).timestamp())


@pytest.fixture
def start(start_gateway, engine):
    return lambda *parts: start_gateway(pool(capacity=64), model(engine.url), *parts)


@pytest.fixture(params=["local", pytest.param("redis", marks=pytest.mark.long)])
def shared(request, tmp_path):
    if request.param == "local":
        yield ""
    else:
        with running_redis(tmp_path / "redis") as server:
            yield server.hcl


def billing(zone, price=2.5):
    return f'billing {{\ncurrency = "EUR"\nper_gpu_hour = {price}\ntime_zone = "{zone}"\n}}'


def put_grant(gateway, label, max_cost, ends_at="2100-01-01", **fields):
    return put_budget(gateway, max_cost, label=label, period="once", ends_at=ends_at, **fields)


async def statuses(gateway, count, **options):
    return [(await gateway.chat(**options)).status for _ in range(count)]


async def spent(gateway):
    """By label, once the ledger and the live counts are seen to agree."""
    await gateway.records()
    listed = {row["label"]: row["spent"] for row in (await gateway.admin("GET", "budgets")).json()["data"]}
    for row in (await gateway.get("/v1/usage")).json()["budgets"]:
        assert row["spent"] in (None, listed[row["label"]])
    return listed


async def codes(gateway):
    return [record.grant for record in await gateway.records() if record.cost]


async def key_of_newcomer(gateway, name):
    def join():
        person = User.objects.create(name=name)
        person.bindings.create(role="member", team=Team.objects.get(name="nlp"))
        return person

    return await gateway.new_key(owner=await run_query(join))


@pytest.mark.parametrize(
    ("zone", "period", "first", "last", "following", "days"),
    [
        # The days of 23 and 25 hours, and a month and a week that hold one.
        ("Europe/Paris", "day", "2027-03-27T23:00", "2027-03-28T21:59", "2027-03-28T22:00", "03-28 03-29"),
        ("Europe/Paris", "day", "2027-10-30T22:00", "2027-10-31T22:59", "2027-10-31T23:00", "10-31 11-01"),
        ("Europe/Paris", "month", "2027-02-28T23:00", "2027-03-31T21:59", "2027-03-31T22:00", "03-01 04-01"),
        ("Europe/Paris", "week", "2027-10-24T22:00", "2027-10-31T22:59", "2027-10-31T23:00", "10-25 11-01"),
        ("Asia/Kolkata", "month", "2027-01-31T18:30", "2027-02-28T18:29", "2027-02-28T18:30", "02-01 03-01"),
        ("Asia/Kolkata", "day", "2027-06-09T18:30", "2027-06-10T18:29", "2027-06-10T18:30", "06-10 06-11"),
    ],
)
async def test_a_period_an_increase_and_a_grant_turn_at_local_midnight(
    travel, start, zone, period, first, last, following, days
):
    first_day, following_day = (f"2027-{day}" for day in days.split())
    travel(f"{first}Z")
    gateway = await start(billing(zone))
    await put_budget(gateway, COST, period=period)
    await put_grant(gateway, "old", 1, following_day, starts_at=first_day)
    await put_grant(gateway, "new", 1, starts_at=following_day)
    await gateway.admin("POST", "budgets/increase", {"kind": "team", "name": "nlp", "amount": COST})
    assert await statuses(gateway, 1) == [200]
    travel(f"{last}Z")
    assert await statuses(gateway, 1) == [200]
    assert f"resets at {following}:00Z" in (await gateway.chat()).error["message"]
    assert await spent(gateway) == {"": 2 * COST, "old": 2 * COST, "new": 0}
    travel(f"{following}Z")
    assert await statuses(gateway, 2) == [200, 429]
    assert await spent(gateway) == {"": COST, "old": 2 * COST, "new": COST}
    served = [(str(row.day), row.grant) for row in await gateway.records() if row.cost]
    assert (served[0], served[2]) == ((first_day, "old"), (following_day, "new"))


async def test_a_new_zone_and_price_leave_the_past_as_it_was(travel, start, tmp_path, engine):
    travel("2027-03-31T20:00Z")
    gateway = await start(billing("Asia/Kolkata", 80))
    await put_budget(gateway, 2 * COST)
    await gateway.chat()
    travel("2027-04-10T12:00Z")
    write_config(tmp_path, pool(capacity=64), model(engine.url), billing("Europe/Paris", 0.75))
    await runtime.reload()
    assert await statuses(gateway, 1) == [200]
    assert "resets at 2027-04-30T22:00:00Z" in (await gateway.chat()).error["message"]
    await gateway.records()
    for table in (Rollup, TeamRollup):
        months = table.objects.filter(span="month").values_list("day", "price").annotate(Sum("cost"))
        assert await run_query(sorted, months) == [
            (date(2027, 4, 1), 750_000, NANO_COST),
            (date(2027, 4, 1), 80_000_000, NANO_COST),
        ]


async def test_grants_are_spent_in_the_order_of_their_ends_and_outlast_a_restart(shared, start):
    gateway = await start(shared)
    await put_grant(gateway, "late", 2 * COST)
    await put_grant(gateway, "EP/X01/1", COST, "2099-01-01")
    await put_grant(gateway, "over", 1, "2020-01-01", starts_at="2019-01-01")
    assert await statuses(gateway, 2) == [200, 200]
    gateway = await start(shared)
    assert await statuses(gateway, 1) == [200]
    refused = await gateway.chat()
    assert "The grant of team nlp (late) is spent" in refused.error["message"]
    assert (refused.error["code"], "retry-after" in refused.headers) == ("insufficient_quota", False)
    await put_grant(gateway, "next", 1, starts_at="2098-01-01")
    assert "(next) starts at 2098-01-01T00:00:00Z" in (await gateway.chat()).error["message"]
    assert await codes(gateway) == ["EP/X01/1", "late", "late"]
    await gateway.admin("DELETE", "budgets?kind=team&name=nlp&label=late")
    assert (await put_grant(gateway, "late", 2 * COST))["spent"] == 2 * COST


async def test_each_scopes_grant_is_charged_and_reports_have_the_narrowest_code_once(gateway):
    await put_grant(gateway, "eu", 2 * COST, kind="org", name="north")
    await put_grant(gateway, "anr", 1)
    vision = await gateway.new_key("vision")
    assert await statuses(gateway, 1) + await statuses(gateway, 1, key=vision) == [200, 200]
    assert "org north (eu)" in (await gateway.chat()).error["message"]
    assert await spent(gateway) == {"eu": 2 * COST, "anr": COST}
    months = TeamRollup.objects.filter(span="month", cost__gt=0).values_list("grant", "cost")
    assert await run_query(sorted, months) == [("anr", NANO_COST), ("eu", NANO_COST)]


async def test_a_grant_for_one_model_stands_in_for_a_spent_one_and_a_daily_cap_still_applies(gateway):
    await put_grant(gateway, "general", 0, "2099-01-01")
    await put_grant(gateway, "chat only", 1, model="chat")
    await put_budget(gateway, 1)
    await put_budget(gateway, COST, label="daily", period="day")
    assert await statuses(gateway, 1) == [200]
    assert "team nlp (daily) is spent for this day" in (await gateway.chat()).error["message"]


async def test_a_burst_spills_into_the_next_grant_and_passes_each_by_one_request_at_most(
    shared, start, engine
):
    gateway, engine.reply = await start(shared), after(gate := asyncio.Event(), answer(completion=1000))
    await put_grant(gateway, "first", 0.025, "2099-01-01")
    await put_grant(gateway, "second", 0.015)
    replies = [gateway.chat(max_tokens=1000) for _ in range(12)]
    await eventually(lambda: engine.running + sum(reply.task.done() for reply in replies) == 12)
    gate.set()
    await asyncio.gather(*replies)
    assert await spent(gateway) == {"first": 0.03003, "second": 0.02002}
    assert {reply.error["code"] for reply in replies if reply.status != 200} == {"budget_held"}


async def test_a_stream_whose_grant_runs_out_moves_whole_to_the_next(shared, start, engine, monkeypatch):
    monkeypatch.setattr("proxy.limits.estimates.STEP_TOKENS", STEP)
    gateway, engine.reply = await start(shared), generating(midway := asyncio.Event())
    await put_grant(gateway, "first", 1, "2099-01-01")
    await put_grant(gateway, "second", 1)
    reply = gateway.chat(stream=True)
    await reply.until(b"word")
    await put_grant(gateway, "first", 0, "2099-01-01")
    await gateway.get("/v1/usage")
    midway.set()
    assert (await reply).events[-1] == "[DONE]"
    assert await spent(gateway) == {"first": 0, "second": (await gateway.record()).cost / 1e9}
    assert [row["held"] for row in (await gateway.get("/v1/usage")).json()["budgets"]] == [0, 0]


@pytest.mark.parametrize("change", ["ends", "is shortened", "is set again", "is replaced", "is renamed"])
async def test_a_request_is_charged_once_whatever_becomes_of_its_grant(
    travel, shared, start, engine, tmp_path, change
):
    travel("2098-12-31T23:59:50Z")
    gateway, engine.reply = await start(shared), after(gate := asyncio.Event(), answer())
    await put_grant(gateway, "first", 1, "2099-01-01", starts_at="2098-01-01")
    await put_grant(gateway, "second", 1)
    reply = gateway.chat(max_tokens=10)
    await eventually(lambda: engine.running)
    if change == "ends":
        travel("2099-01-01T00:00:01Z")
    elif change == "is shortened":
        await put_grant(gateway, "first", 1, "2098-06-01")
    elif change == "is renamed":
        renamed = BASE.replace('team "nlp" {}', 'team "language" { renamed_from = "nlp" }')
        write_config(tmp_path, pool(capacity=64), model(engine.url), shared, base=renamed)
        await runtime.reload()
        assert (await gateway.admin("GET", "budgets")).json()["data"][0]["name"] == "language"
    else:
        await gateway.admin("DELETE", "budgets?kind=team&name=nlp&label=first")
        await put_grant(gateway, "first" if change == "is set again" else "third", 1, "2099-06-01")
    await gateway.get("/v1/usage")
    gate.set()
    assert (await reply).status == 200
    expected = {"third": 0} if change == "is replaced" else {"first": COST}
    assert (await spent(gateway), await codes(gateway)) == (expected | {"second": 0}, ["first"])


async def test_each_member_has_the_default_to_themselves_whenever_they_came(gateway):
    ada = await key_of_newcomer(gateway, "ada")
    await put_budget(gateway, COST, "members")
    bo = await key_of_newcomer(gateway, "bo")
    for key in (ada, bo):
        assert await statuses(gateway, 2, key=key) == [200, 429]
    assert await statuses(gateway, 2) == [200, 200]
    await put_budget(gateway, 3 * COST, "user", "nlp/ada")
    await put_budget(gateway, 2 * COST, "members")
    assert await statuses(gateway, 2, key=bo) == [200, 429]
    assert await statuses(gateway, 3, key=ada) == [200, 200, 429]
    await gateway.admin("DELETE", "budgets?kind=members&name=nlp")
    assert await statuses(gateway, 1, key=bo) + await statuses(gateway, 1, key=ada) == [200, 429]


@pytest.mark.parametrize("is_announced", [True, False])
async def test_a_credit_and_a_charge_reach_the_scopes_above_and_their_grants(
    shared, start, monkeypatch, is_announced
):
    gateway = await start(shared)
    await put_budget(gateway, COST)
    await put_grant(gateway, "anr", COST)
    await put_grant(gateway, "eu", COST, kind="org", name="north")
    assert await statuses(gateway, 2) == [200, 429]
    day = (await gateway.records())[0].day
    if not is_announced:
        monkeypatch.setattr("budgets.ledger.adjustments.announce", lambda change: None)

    def adjust(cost):
        whose = {"scope": "team:nlp", "org": "north", "team": "nlp", "grant": "anr"}
        with locked_as(OPERATOR) as actor:
            store_adjustments([Adjustment(**whose, cost=cost, day=day, booked_on=day, reason="A test")])
            audit.record(actor, "adjustment.made", "team nlp")

    for cost, expected in ((-3 * NANO_COST, 200), (2 * NANO_COST, 429)):
        await run_query(adjust, cost)
        if not is_announced:
            await gateway.gateway.budgets.refresh()
        assert await statuses(gateway, 1) == [expected]
    assert await spent(gateway) == {"": COST, "anr": COST, "eu": COST}
    assert await run_query(ScopeSpend.objects.filter(scope__startswith="key:").exclude(adjusted=0).count) == 0


async def test_a_tag_in_the_header_cannot_spend_another_organisations_budget(start):
    gateway = await start('tags {\nheader = "X-Tags"\nallowed = ["thesis"]\n}')
    await put_budget(gateway, 1, "tag", "thesis", org="south")
    chem, tagged = await gateway.new_key("chem"), {"x-tags": "thesis"}
    assert (await gateway.chat(headers=tagged)).error["code"] == "tag_not_allowed"
    assert await statuses(gateway, 1, key=chem, headers=tagged) == [200]
    assert await spent(gateway) == {"": COST}
