from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from django.db import OperationalError

from accounts.actor import Actor
from budgets.ledger.store import store
from budgets.reports.ranges import Days
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from proxy.models import ShareHour
from proxy.scheduling import history
from proxy.scheduling.history import ShareHistory
from proxy.statements.shares import shares_of
from tests.support.accounts import OPERATOR
from tests.support.configuration import model, pool
from tests.support.usage import record

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


async def stored(*group_by):
    rows = await run_query(lambda: ShareHour.objects.totals(*group_by))
    return [tuple(row.values()) for row in rows]


async def test_slot_seconds_are_stored_as_entitled_received_lent_and_borrowed(start_cluster):
    cluster = await start_cluster(4)
    await cluster.run("chem", n=3)
    await cluster.run("nlp")
    cluster.advance(10)
    await cluster.gateway.gateway.dispatcher.history.flush()
    cluster.advance(5)
    await cluster.gateway.stop()
    assert await stored("org") == [("north", 15, 15, 30, 0, 0, 0), ("south", 15, 45, 0, 30, 0, 0)]


async def test_each_minute_is_added_to_its_own_hour(transactional_db):
    with time_machine.travel(NOON - timedelta(minutes=2), tick=False) as wall:
        minutes = ShareHistory(lambda: [("main", "north", [1, 2, 3, 4, 5, 6])])
        for _ in range(3):
            wall.shift(60.01)
            await minutes.flush()
    assert await stored("start") == [
        (NOON - timedelta(hours=1), 2, 4, 6, 8, 10, 12),
        (NOON, 1, 2, 3, 4, 5, 6),
    ]


@pytest.mark.parametrize("failure", [OperationalError("down"), TimeoutError()])
async def test_what_the_database_did_not_take_is_stored_later(transactional_db, monkeypatch, failure):
    def refuse(*arguments):
        raise failure

    minutes = ShareHistory(lambda: [("main", "north", [1, 2, 3, 4, 5, 6])])
    with monkeypatch.context() as patch:
        patch.setattr(history, "add_to", refuse)
        with pytest.raises(DatabaseUnavailable):
            await minutes.flush()
    await minutes.flush()
    assert await stored("org") == [("north", 2, 4, 6, 8, 10, 12)]


@pytest.mark.parametrize("failure", [OperationalError("the connection broke"), TimeoutError()])
async def test_a_commit_that_only_seemed_to_fail_counts_once(transactional_db, monkeypatch, failure):
    def commit_then_fail(*arguments, store=history._store):
        store(*arguments)
        raise failure

    shares = ShareHistory(lambda: [("main", "north", [1, 2, 3, 4, 5, 6])])
    with monkeypatch.context() as patch:
        patch.setattr(history, "_store", commit_then_fail)
        with pytest.raises(DatabaseUnavailable):
            await shares.flush()
    await shares.flush()
    assert await stored("org") == [("north", 2, 4, 6, 8, 10, 12)]


def test_a_period_is_half_open_and_holds_only_the_actors_organisations(cast):
    for number in range(3):
        for org in ("north", "south"):
            seconds = {"entitled": 0, "received": 10**number, "lent": 0, "borrowed": 0}
            start = NOON + timedelta(days=number)
            ShareHour.objects.create(start=start, day=start.date(), pool="main", org=org, **seconds)

    def received(actor):
        hours = ShareHour.objects.visible_to(actor).during(Days(NOON.date(), NOON.date() + timedelta(days=2)))
        return {row["org"]: row["received"] for row in hours.totals("org")}

    assert received(OPERATOR) == {"north": 11, "south": 11}
    assert received(Actor.for_user(cast.other_org_admin)) == {"south": 11}
    assert received(Actor.for_user(cast.member)) == {"north": 11}


def test_a_share_shows_its_whole_organisations_pauses_moves_and_lost_slot_time(cast):
    seconds = {"entitled": 0, "received": 7200, "lent": 0, "borrowed": 0}
    ShareHour.objects.create(start=NOON, day=NOON.date(), pool="main", org="north", **seconds)
    counts = {"pauses": 3, "moves": 1, "reclaimed_slot_ms": 900_000}
    store([record("2030-01-01T12:00", team=team, **counts) for team in ("nlp", "vision")])
    store(
        [record("2030-01-01T12:00", org="south", team="chem", **counts), record("2030-01-02T12:00", **counts)]
    )
    (share,) = shares_of(Actor.for_user(cast.member), Days.through(NOON.date(), NOON.date()))
    assert (share.pauses, share.moves, share.lost_slot_hours) == (6, 2, 0.5)


async def test_nobody_is_entitled_to_the_part_of_a_slot_that_rounding_reserves(start_cluster):
    cluster = await start_cluster(2)
    await cluster.run("nlp", n=2)
    cluster.advance(10)
    await cluster.gateway.gateway.dispatcher.history.flush()
    assert await stored("org") == [("north", 15, 20, 0, 0, 0, 0)]
    assert [cluster.gateway.metric("llmflow_quota", org=org) for org in ("north", "south")] == [1.5, 0.5]


async def test_decayed_usage_and_the_ranks_that_follow_survive_a_restart(start_gateway, engine):
    parts = pool(), model(engine.url)
    gateway = await start_gateway(*parts)
    await gateway.chat()
    gateway = await start_gateway(*parts)
    assert gateway.metric("llmflow_fairshare_usage", org="north") == pytest.approx(40_000e-9, rel=0.01)
    (main,) = (await gateway.admin("GET", "fairshare")).json()["data"]
    assert {org["org"]: org["rank"] for org in main["orgs"]} == {"north": 1, "south": 0}


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_pool_that_is_removed_and_added_again_keeps_its_usage(
    start_gateway, engine, configure, restarts
):
    parts, without = (pool(), model(engine.url)), 'removed {\npools = ["main"]\nmodels = ["chat"]\n}'
    gateway = await start_gateway(*parts)
    await gateway.chat()
    await gateway.gateway.reload(configure(without))
    gateway = await start_gateway(without) if restarts else gateway
    assert gateway.metric("llmflow_fairshare_usage") == 0
    await gateway.gateway.reload(configure(*parts))
    assert gateway.metric("llmflow_fairshare_usage", org="north") == pytest.approx(40_000e-9, rel=0.01)
    assert (await gateway.chat()).status == 200
