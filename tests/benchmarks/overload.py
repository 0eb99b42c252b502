"""What clients see at twice the load that a pool can serve, when a server dies, and when an owner returns.

The upstreams have fixed slots and take a fixed time, so these are figures of the queue, not of a GPU.
"""

import asyncio
import contextlib
import random
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.load import straight_to, through
from tests.support.serve import serving
from tests.support.slots import slots_server

SLOTS, REQUEST_SECONDS, RUN_SECONDS = 8, 0.2, 10
# Requests a second that the two servers can finish.
FULL_LOAD = 2 * SLOTS / REQUEST_SECONDS
QUEUE_SIZE, RECLAIM_AFTER = 160, 2.0
TEAMS = {"north": "nlp", "south": "chem"}


@contextlib.contextmanager
def cluster(folder, servers=2, seconds=REQUEST_SECONDS):
    """Gives the gateway, and each server's URL and process."""
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(slots_server(folder / f"{number}.log", SLOTS, seconds))
            for number in range(servers)
        ]
        settings = f'queue_size = {QUEUE_SIZE}\nreclaim_after = "{RECLAIM_AFTER}s"'
        upstreams = model(*(url for url, _ in started), upstream=f"max_active = {SLOTS}")
        yield (
            stack.enter_context(serving(folder, pool(capacity=servers * SLOTS, extra=settings), upstreams)),
            started,
        )


async def offer(route, loads):
    """Poisson arrivals that do not slow down when the answers do. `loads` are parts of the full load."""
    chance, loop = random.Random(1), asyncio.get_running_loop()
    requests, start, at = [], loop.time(), 0.0
    while (at := at + chance.expovariate(FULL_LOAD * sum(loads.values()))) < RUN_SECONDS:
        await asyncio.sleep(start + at - loop.time())
        requests.append(route.send(chance.choices(list(loads), list(loads.values()))[0]))
    return await asyncio.gather(*requests)


async def report(title, served, loads):
    async with through(served, **TEAMS) as route:
        load, deepest = asyncio.create_task(offer(route, loads)), 0
        while not load.done():
            deepest = max(deepest, await route.queued())
            await asyncio.sleep(0.2)
        retries = await route.metric("llmflow_upstream_retries_total")
    print(f"{title}: deepest queue {deepest}, {retries:.0f} retries")
    for org in loads:
        results = [result for result in await load if result.user == org]
        waits = [int(result.headers["x-llmflow-queue-ms"]) for result in results if result.whole]
        errors = Counter(result.status for result in results if not result.whole)
        p99 = statistics.quantiles(waits, n=100, method="inclusive")[98]
        print(f"  {org}: {len(results)} requests, p99 wait {p99:.0f} ms, errors {dict(errors) or 'none'}")


async def twice_the_load(folder):
    with cluster(folder) as (served, _):
        await report("Twice the load", served, {"north": 0.5, "south": 1.5})


async def one_server_killed(folder):
    with cluster(folder) as (served, [(_, doomed), _]):
        asyncio.get_running_loop().call_later(RUN_SECONDS / 2, doomed.kill)
        await report("One of two servers killed at 80% load", served, {"north": 0.6, "south": 0.2})


async def owners_wait(route, seconds):
    borrowers = [route.send("south") for _ in range(SLOTS)]
    await eventually(lambda: len(route.results) == SLOTS)
    await asyncio.sleep(0.3)
    owner = await route.send("north")
    assert all(result.whole for result in [owner, *await asyncio.gather(*borrowers)])
    return owner.ended_at - owner.sent_at - seconds


async def owner_returns(folder, seconds=6):
    with cluster(folder, servers=1, seconds=seconds) as (served, [(url, _)]):
        async with through(served, **TEAMS) as route:
            wait = await owners_wait(route, seconds)
        async with straight_to(url) as route:
            control = await owners_wait(route, seconds)
    print(
        f"Behind {seconds} s borrowers an owner starts after {wait:.2f} s; without llmflow, {control:.2f} s"
    )
    if wait > RECLAIM_AFTER + 0.5:
        sys.exit("llmflow missed its target")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for scenario in (twice_the_load, one_server_killed, owner_returns):
            asyncio.run(scenario(Path(folder) / scenario.__name__))
