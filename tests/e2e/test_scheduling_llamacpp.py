"""The order and the owner's return on a real llama-server, each beside a control sent straight to it.

Of its two slots north owns both, so south only borrows. No `max_active` is set: the gateway asks the server.
"""

import asyncio

import pytest

from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.load import next_to_start, straight_to, through
from tests.support.processes import wait_until
from tests.support.serve import serving

pytestmark = pytest.mark.long

# Far longer than any test runs.
LONG = {"max_tokens": 950, "ignore_eos": True}
DEFERRED, PROCESSING = "llamacpp:requests_deferred", "llamacpp:requests_processing"


async def reaches(engine, name, value):
    async def holds():
        return await engine.metric(name) == value

    await eventually(holds)


async def is_idle(engine):
    # llama-server sees that a plain request's client has left only in a second in which it sends
    # nobody anything, its metrics included.
    if busy := await engine.metric(PROCESSING):
        await asyncio.sleep(1.1)
    return not busy


@pytest.fixture
async def direct(llama_server):
    async with straight_to(llama_server) as route:
        yield route
        await route.leave()
        await eventually(lambda: is_idle(route))


@pytest.fixture(scope="module")
def served(tmp_path_factory, llama_server):
    parts = pool(capacity=2, extra='reclaim_after = "100ms"'), model(llama_server, engine="llamacpp")
    # Probes would show in the engine's queue. Without isolation there are none of the cache.
    with serving(tmp_path_factory.mktemp("llamacpp"), 'cache_isolation = "none"', *parts) as served:
        wait_until(lambda: "resumes completions" in served.log.read_text(), served.process, served.log)
        yield served


async def test_an_owner_overtakes_a_flood(served, direct):
    async with through(served, flood="chem", late="nlp") as route:
        # The engine is asked for nothing that it cannot start, so its own queue stays empty.
        assert await next_to_start(route, route.queued, LONG, LONG) == "late"
        assert await direct.metric(DEFERRED) == 0


async def test_without_the_gateway_the_flood_goes_first(direct):
    assert await next_to_start(direct, lambda: direct.metric(DEFERRED), LONG, LONG) == "flood"


async def test_an_owner_is_answered_before_any_long_borrower_ends(served, direct):
    async with through(served, borrower="chem", owner="nlp") as route:
        borrowers = [route.send("borrower", **LONG) for _ in range(2)]
        await reaches(direct, PROCESSING, 2)
        assert (await route.send("owner", max_tokens=1)).whole
        await eventually(lambda: route.has(inflight=2, queued=0))
        assert not any(borrower.done() for borrower in borrowers)
        assert await route.metric("llmflow_reclaims_total") == 1


async def test_without_the_gateway_an_owner_waits_until_a_borrower_ends(direct):
    borrowers = [direct.send("borrower", **LONG) for _ in range(2)]
    await reaches(direct, PROCESSING, 2)
    owner = direct.send("owner", max_tokens=1)
    await reaches(direct, DEFERRED, 1)
    assert not owner.done()
    borrowers[0].cancel()
    assert (await owner).whole
