import asyncio

import httpx
import pytest

from tests.e2e.batches.checks import check_charges, check_results
from tests.e2e.batches.site import Site, as_file, client_of, questions, submit
from tests.support.clock import eventually
from tests.support.configuration import model, pool

pytestmark = pytest.mark.long


async def test_running_lines_get_the_grace_period_so_that_none_runs_twice(start_simulated, tmp_path):
    engine, asked = await start_simulated(allowance=0), questions("s", 12)
    with Site(tmp_path, pool(capacity=4), model(engine.url), 'shutdown_grace = "5m"') as site:
        served = await site.start()
        key = served.new_key()
        async with client_of(served, key) as client:
            batch = await submit(client, as_file(asked))
        await eventually(lambda: len(engine.generations) == 4)
        served.process.terminate()
        await eventually(lambda: "stopping;" in served.log.read_text())
        assert (await asyncio.to_thread(httpx.get, f"{served.url}/healthz")).status_code == 503
        engine.release()
        await eventually(lambda: served.process.poll() is not None)
        assert len(engine.generations) == 4
        site.kill()
        async with client_of(await site.start(), key) as client:
            check_charges(site, await check_results(client, batch, asked))
        assert len(engine.generations) == len(asked)
