"""A change of rights reaches the requests that are waiting or running."""

import asyncio

import pytest
from django.utils import timezone

from accounts.models import Key
from llmflow.core.db.queries import run_query
from proxy.pipeline import open_requests
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import DONE, delta, stream, usage

CHANGES = {
    "revoked": ("DELETE", "keys/{id}", b"", 401),
    "team disabled": ("DELETE", "teams/nlp", b"", 401),
    "organisation disabled": ("DELETE", "orgs/north", b"", 401),
    "suspended": ("POST", "keys/{id}/suspend", b"", 403),
    "network barred": ("PUT", "allowlists", {"kind": "team", "name": "nlp", "cidrs": ["192.0.2.0/24"]}, 403),
}


@pytest.fixture
def gate(engine):
    gate = asyncio.Event()
    engine.reply = stream(delta("one "), gate, delta("two", counts=usage(), finish="stop"), DONE)
    return gate


@pytest.fixture
async def gateway(start_gateway, engine):
    return await start_gateway(pool(capacity=1), model(engine.url, upstream="max_active = 1"))


async def change(gateway, method, path, body):
    keys = (await gateway.admin("GET", "keys?team=nlp")).json()["data"]
    assert (await gateway.admin(method, path.format(**keys[0]), body)).status < 300


async def one_running_and_five_waiting(gateway, **running_options):
    running = gateway.chat(stream=True, **running_options)
    await running.until(b"one ")
    waiting = [gateway.chat(stream=True) for _ in range(5)]
    await eventually(lambda: gateway.metric("llmflow_queue_depth") == 5)
    return running, waiting


@pytest.mark.parametrize("name", CHANGES)
async def test_waiting_requests_are_refused_and_a_running_one_ends_and_is_billed(gateway, engine, gate, name):
    *request, status = CHANGES[name]
    running, waiting = await one_running_and_five_waiting(gateway)
    await change(gateway, *request)
    assert [(await reply).status for reply in waiting] == [status] * 5
    assert (await running).error["code"] == waiting[0].error["code"]
    assert len(engine.received) == 1
    (billed,) = [record for record in await gateway.records() if record.cost]
    assert (billed.outcome, billed.status) == ("partial", status)


async def test_a_slot_that_comes_free_before_the_job_has_run_starts_nothing(gateway, engine, gate):
    running, waiting = await one_running_and_five_waiting(gateway, key=await gateway.new_key("chem"))
    gateway.gateway.jobs.cancel(gateway.gateway.open_requests.after_change)
    await change(gateway, "DELETE", "keys/{id}", b"")
    gate.set()
    assert [(await reply).status for reply in waiting] == [401] * 5
    assert (await running).events[-1] == "[DONE]"
    assert len(engine.received) == 1


async def test_a_change_that_takes_no_right_away_stops_nothing(gateway, gate):
    running, waiting = await one_running_and_five_waiting(gateway)
    await change(gateway, "PATCH", "keys/{id}", {"name": "renamed"})
    await gateway.gateway.open_requests.after_change.run_once()
    gate.set()
    assert [(await reply).events[-1] for reply in (running, *waiting)] == ["[DONE]"] * 6


async def test_a_revocation_that_nobody_announced_is_found_in_turn(gateway, gate):
    running, waiting = await one_running_and_five_waiting(gateway)
    await run_query(lambda: Key.objects.update(revoked_at=timezone.now()))
    await gateway.gateway.open_requests.in_turn.run_once()
    assert {(await reply).error["code"] for reply in (running, *waiting)} == {"invalid_api_key"}


async def test_a_sweep_is_ended_a_few_requests_at_a_time_and_none_reaches_the_engine(
    gateway, engine, gate, monkeypatch
):
    monkeypatch.setattr(open_requests, "ENDED_AT_ONCE", 2)
    running, waiting = await one_running_and_five_waiting(gateway)
    still_open, steps = gateway.gateway.open_requests.by_id, []
    suspending = asyncio.create_task(change(gateway, *CHANGES["suspended"][:3]))
    async with asyncio.timeout(60):
        while before := len(still_open):
            await asyncio.sleep(0)
            steps.append(before - len(still_open))
    await suspending
    assert max(steps) == 2 and len(engine.received) == 1
    assert {reply.error["code"] for reply in await asyncio.gather(running, *waiting)} == {"key_suspended"}
