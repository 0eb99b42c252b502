import asyncio

from django.db.models import Sum

from budgets.ledger import floods
from budgets.models import Rollup
from llmflow.core.db.queries import run_query
from tests.support.clock import Clock
from tests.support.configuration import model, pool
from tests.support.usage import record


async def refusals_in_rollups(gateway):
    await gateway.records()
    await gateway.gateway.ledger.spool_tallies()
    await gateway.records()
    days = Rollup.objects.filter(span="day")
    return (await run_query(lambda: days.aggregate(total=Sum("refused_requests"))))["total"]


async def test_refusals_take_none_of_the_room_for_answers_while_nothing_is_stored(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url), "store { queue_size = 6 }", clock=Clock())
    key = await gateway.new_key(rpm=1)
    await gateway.gateway.jobs.stop()
    flood = [await gateway.chat(key=key) for _ in range(20)] + [await gateway.chat(n=0) for _ in range(5)]
    assert [reply.status for reply in flood] == [200, *[429] * 19, *[400] * 5]
    assert [(await gateway.chat()).status for _ in range(6)] == [*[200] * 5, 503]
    # The 503 counts as a failure.
    assert await refusals_in_rollups(gateway) == 24


async def test_a_flood_is_counted_in_bulk_and_other_refusals_keep_their_records(
    start_gateway, engine, monkeypatch
):
    monkeypatch.setattr(floods, "SINGLE_RECORDS", 3)
    monkeypatch.setattr(floods, "SINGLE_RECORDS_PER_SECOND", 0)
    gateway = await start_gateway(pool(), model(engine.url))
    await gateway.gateway.jobs.stop()
    flood = await asyncio.gather(*(gateway.chat(model=f"made-up-{number}") for number in range(50)))
    others = [await gateway.chat(n=0), await gateway.chat(model="nope", key=await gateway.new_key())]
    assert await refusals_in_rollups(gateway) == 52
    assert gateway.metric("llmflow_requests_total", outcome="refused") == 52
    ids = {row.id for row in await gateway.records()}
    assert len(ids) == 3 + 1 + 2
    assert ids >= {reply.headers["x-request-id"] for reply in [flood[0], *others]}


def test_tallies_keep_to_their_hour_and_stay_few_whatever_a_client_varies(monkeypatch):
    monkeypatch.setattr(floods, "MAX_TALLIES", 2)
    flood = floods.Floods()
    for when in ("2027-03-01T10:59:59", "2027-03-01T11:00:00"):
        for number in range(10):
            flood.tally(record(when, tags=f"tag-{number}", outcome="refused"))
    assert [tally.count for tally in flood.tallies.values()] == [1, 1, 8, 10]
