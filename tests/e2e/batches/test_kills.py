"""Gateways are killed at random moments while batches are uploaded, checked, run and finished."""

import asyncio
import contextlib
import random
import sys

import openai
import pytest

from tests.e2e.batches.checks import check_charges, check_results
from tests.e2e.batches.site import (
    SECRET,
    Site,
    as_file,
    client_of,
    files_holding,
    has_ended,
    questions,
    submit,
    until,
)
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.installation import BUDGET, LIMITS
from tests.support.redis import running_redis

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]

KILLS, LINES, SLOTS = 20, 48, 32
GATEWAY = [sys.executable, "-m", "tests.e2e.batches.hurried_gateway"]
# Each round submits a batch, and kills up to so many seconds after it has come so far.
STAGES = {
    "uploading": (None, 0.1),
    "running": (lambda batch: batch.request_counts.completed, 0.2),
    "ending": (lambda batch: batch.request_counts.completed == LINES or has_ended(batch), 0.02),
}


@pytest.fixture(params=["sqlite", "replicas"])
async def site(request, start_simulated, tmp_path):
    engine = await start_simulated(token_seconds=0.04)
    parts = pool(capacity=SLOTS), model(engine.url, upstream=f"max_active = {SLOTS}")
    with contextlib.ExitStack() as stack:
        shared, names = {}, ["only"]
        if request.param == "replicas":
            redis = stack.enter_context(running_redis(tmp_path / "redis"))
            shared, names = {"postgres": request.getfixturevalue("postgres"), "redis": redis}, ["a", "b"]
        site = stack.enter_context(Site(tmp_path, *parts, command=GATEWAY, **shared))
        site.engine, site.names, site.chance = engine, names, random.Random(request.param)
        yield site


async def submit_and_kill(site, key, number, stage):
    """Gives the batch's ID if the gateway lived to confirm it."""
    chance, (has_come_so_far, seconds) = site.chance, STAGES[stage]
    victims = chance.sample(site.names, chance.choice([1, 1, len(site.names)]))
    async with client_of(site.replicas[chance.choice(site.names)], key) as client:
        content = as_file(questions(f"r{number}", LINES))
        submitting = asyncio.create_task(submit(client, content, metadata={"name": f"r{number}"}))
        if has_come_so_far:
            await until(client, await submitting, has_come_so_far, pause=0)
        await asyncio.sleep(chance.random() * seconds)
        for name in victims:
            site.kill(name)
        with contextlib.suppress(openai.APIConnectionError):
            return (await submitting).id
    return None


async def test_every_line_has_one_result_and_one_charge(site):
    for name in site.names:
        served = await site.start(name)
    served.admin("PUT", "budgets", {"kind": "team", "name": "nlp", **BUDGET}).raise_for_status()
    key, confirmed = served.new_key(**LIMITS), set()

    for number, stage in enumerate(site.chance.choices(list(STAGES), weights=[1, 2, 1], k=KILLS)):
        confirmed.add(await submit_and_kill(site, key, number, stage))
        assert files_holding(site.folder, SECRET) == []
        # The last replica to die stays dead, so the other has to carry on its batches.
        if number < KILLS - 1 or not site.replicas:
            dead = [name for name in site.names if name not in site.replicas]
            await asyncio.gather(*map(site.start, dead if number < KILLS - 1 else dead[:1]))

    (served,) = site.replicas.values()
    async with client_of(served, key) as client:
        batches, charges = [batch async for batch in client.batches.list()], {}
        assert confirmed - {None} <= {batch.id for batch in batches}
        for batch in batches:
            charges |= await check_results(client, batch, questions(batch.metadata["name"], LINES))
        assert len([file async for file in client.files.list(purpose="batch_output")]) == len(batches)

        async def budget_agrees():
            (budget,) = (await client.get("/usage", cast_to=object))["budgets"]
            return (round(budget["spent"] * 10**9), budget["held"]) == (sum(charges.values()), 0)

        check_charges(site, charges)
        await eventually(budget_agrees)
    assert len(site.engine.generations) > len(charges), "no kill cut a line short"
    assert files_holding(site.folder, SECRET) == []
    print(f"{len(batches)} batches, {len(charges)} lines, {len(site.engine.generations)} generations")
