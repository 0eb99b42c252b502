"""What it costs a bystander's stream when a sweep of thousands is watched, and when its key is suspended."""

import argparse
import asyncio
import itertools
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import django

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
django.setup()

from tests.support.clock import eventually  # noqa: E402
from tests.support.configuration import model, pool  # noqa: E402
from tests.support.gateway import CHAT  # noqa: E402
from tests.support.installation import ADMIN  # noqa: E402
from tests.support.processes import answers, free_port, running, wait_until  # noqa: E402
from tests.support.serve import serving  # noqa: E402

SLOTS, WATCHERS = 8, 8
ENDLESS = CHAT | {"stream": True, "max_tokens": 30_000}


async def measure(served, session, options):
    arrivals, looks = [], []
    sweep_key = served.admin("POST", "keys", {"team": "chem"}).json()

    async def call(key, on_token=lambda: None):
        headers = {"authorization": f"Bearer {key}"}
        async with session.post(f"{served.url}/v1/chat/completions", json=ENDLESS, headers=headers) as reply:
            async for _ in reply.content.iter_any():
                on_token()

    async def look():
        began = time.perf_counter()
        async with session.get(f"{served.url}/admin/running", headers=ADMIN, raise_for_status=True) as reply:
            counts = (await reply.json())["counts"]
        looks.append(time.perf_counter() - began)
        return sum(counts.values())

    async def watch():
        for _ in range(options.seconds):
            await asyncio.gather(look(), asyncio.sleep(1))

    async def stop():
        address = f"{served.url}/admin/keys/{sweep_key['id']}/suspend"
        async with session.post(address, headers=ADMIN, raise_for_status=True):
            await asyncio.gather(*sweep)

    async def report(title, work):
        arrivals[:], looks[:] = [began := time.perf_counter()], []
        await work
        gaps = [later - earlier for earlier, later in itertools.pairwise([*arrivals, time.perf_counter()])]
        look = f", median look {statistics.median(looks) * 1000:.0f} ms" if looks else ""
        print(f"{title}: {time.perf_counter() - began:.1f} s, longest gap {max(gaps) * 1000:.0f} ms{look}")

    async def has_arrived():
        return await look() == len(sweep) + 1

    bystander = asyncio.create_task(call(served.new_key(), lambda: arrivals.append(time.perf_counter())))
    await eventually(lambda: arrivals)
    sweep = []
    while len(sweep) < options.requests:
        more = min(200, options.requests - len(sweep))
        sweep += [asyncio.create_task(call(sweep_key["key"])) for _ in range(more)]
        await eventually(has_arrived)
    await report(f"{options.requests} open, nobody looks", asyncio.sleep(options.seconds))
    await report(f"{WATCHERS} look each second", asyncio.gather(*(watch() for _ in range(WATCHERS))))
    await report("The key is suspended", stop())
    assert not bystander.done() and await look() == 1
    bystander.cancel()


async def main(served, options):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        await measure(served, session, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=4000, help="at most the queue's size")
    parser.add_argument("--seconds", type=int, default=10, help="for each of the first two rows")
    options, port = parser.parse_args(), free_port()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as name:
        url, log = f"http://127.0.0.1:{port}", Path(name) / "engine.log"
        cluster = (
            pool(capacity=SLOTS, extra='queue_timeout = "10m"'),
            model(url, upstream=f"max_active = {SLOTS}"),
        )
        with running([sys.executable, "-m", "tests.benchmarks.rig.upstream", port], log) as engine:
            wait_until(lambda: answers(f"{url}/health"), engine, log)
            with serving(Path(name), *cluster) as served:
                asyncio.run(main(served, options))
