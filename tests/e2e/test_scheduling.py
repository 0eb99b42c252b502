"""Shares through `serve`, against an upstream with fixed slots, each beside a control without the gateway.

North owns three quarters of the pool. A request ends only when the test says so.
"""

import asyncio

import pytest

from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.load import straight_to, through
from tests.support.slots import Slots, slots_server

pytestmark = pytest.mark.long

NO_RECLAIM = 'reclaim_after = "1h"'


@pytest.fixture
def serve_slots(serve, engine):
    async def start(count, settings):
        engine.reply = Slots(count)
        parts = pool(capacity=count, extra=settings), model(engine.url, upstream=f"max_active = {count}")
        return await asyncio.to_thread(serve, *parts), engine.reply

    return start


async def fresh_slots(engine, count):
    await eventually(lambda: not engine.running)
    engine.reply = Slots(count)
    return engine.reply


async def souths_part(route, slots, all_waiting):
    """Of the slots in use, over one turnover for each client, once the first arrivals have gone."""
    route.keep_sending("south", 192)
    route.keep_sending("north", 24)
    await eventually(all_waiting)
    await slots.filled()
    held = []
    for _ in range(216 + 216):
        await slots.turn_over()
        held.append(sum(user == "south" for user, _ in slots.running) / len(slots.running))
    return sum(held[216:]) / 216


async def test_shares_hold_against_eight_times_as_many_clients(serve_slots, engine):
    served, slots = await serve_slots(16, NO_RECLAIM)
    async with through(served, north="nlp", south="chem") as route:
        part = await souths_part(route, slots, lambda: route.has(queued=200))
    assert part == pytest.approx(0.25, abs=0.03)

    slots = await fresh_slots(engine, 16)
    async with straight_to(engine.url) as route:
        assert await souths_part(route, slots, lambda: slots.waiting == 200) > 0.8


async def test_an_owner_returns_to_a_full_pool_and_each_borrower_is_answered_and_charged_once(
    serve_slots, engine
):
    served, slots = await serve_slots(4, 'reclaim_after = "50ms"')
    async with through(served, owner="nlp", borrower="chem") as route:
        requests = [route.send("borrower") for _ in range(4)]
        await slots.filled()
        requests += [route.send("owner") for _ in range(3)]
        await eventually(lambda: slots.started.count("owner") == 3)
        assert (engine.cancelled, [result.status for result in route.results]) == (3, [0] * 7)
        slots.finish_all()
        results = await asyncio.gather(*requests)
    assert [result.json()["choices"][0]["message"]["content"] for result in results] == ["Hello"] * 7
    assert await asyncio.to_thread(served.stop) == 0
    charged = {row["org"]: (row["requests"], row["completion_tokens"]) for row in served.export()}
    assert charged == {"north": ("3", "9"), "south": ("4", "12")}

    slots = await fresh_slots(engine, 4)
    async with straight_to(engine.url) as route:
        for _ in range(4):
            route.send("borrower")
        await slots.filled()
        route.send("owner")
        await eventually(lambda: slots.waiting)
        assert "owner" not in slots.started


async def turnovers_before_one_request(route, slots, queue_holds):
    for _ in range(500 + slots.count):
        route.send("colleague")
    await slots.filled()
    await eventually(lambda: queue_holds(500))
    route.send("person")
    await eventually(lambda: queue_holds(501))
    turnovers = 1
    while await slots.turn_over() != "person":
        turnovers += 1
    return turnovers


@pytest.mark.parametrize("count", [1, 4])
async def test_a_colleagues_flood_delays_a_person_by_one_turnover(serve_slots, count):
    served, slots = await serve_slots(count, NO_RECLAIM)
    async with through(served, colleague="nlp", person="nlp") as route:
        turnovers = await turnovers_before_one_request(route, slots, lambda size: route.has(queued=size))
    assert turnovers == 1


async def test_without_the_gateway_a_person_waits_for_the_whole_flood(engine):
    slots = await fresh_slots(engine, 1)

    async with straight_to(engine.url) as route:
        assert await turnovers_before_one_request(route, slots, lambda size: slots.waiting == size) == 501


async def test_no_unanswered_request_fails_when_one_of_two_servers_is_killed(serve, tmp_path):
    with (
        slots_server(tmp_path / "first.log", 4, 0.05) as (first, doomed),
        slots_server(tmp_path / "second.log", 4, 0.05) as (second, _),
    ):
        served = serve(pool(capacity=8), model(first, second, upstream="max_active = 4"))
        async with through(served, north="nlp", south="chem") as route:
            route.keep_sending("north", 16)
            route.keep_sending("south", 16, stream=True)
            await eventually(lambda: len(route.results) > 60)
            doomed.kill()
            sent = route.results[:]
            await eventually(lambda: len(route.results) > len(sent) + 60 and all(r.ended_at for r in sent))
            assert await route.has(capacity=4)
            assert await route.metric("llmflow_upstream_retries_total") > 0
    failed = [result for result in route.results if result.ended_at and not result.whole]
    assert [result for result in failed if b"delta" not in result.body] == []
