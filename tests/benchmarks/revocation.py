"""How long a revocation on one replica takes to reach another, whose cache would keep the key for an hour."""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import django

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
django.setup()

from tests.support.installation import ADMIN, installed, under_load  # noqa: E402

ROUNDS, CLIENTS, TARGET_SECONDS = 200, 16, 1.0
SETTINGS = 'key_cache_ttl = "1h"\nauth_failures_per_minute = 0'


async def seconds_to_revoke(session, here, there):
    """From sending the revocation here until the key is refused there."""
    async with session.post(f"{here.url}/admin/keys", json={"team": "nlp"}, headers=ADMIN) as response:
        key = await response.json()

    async def status():
        headers = {"authorization": f"Bearer {key['key']}"}
        async with session.get(f"{there.url}/v1/models", headers=headers) as response:
            return response.status

    assert await status() == 200
    began = time.perf_counter()
    async with session.delete(f"{here.url}/admin/keys/{key['id']}", headers=ADMIN, raise_for_status=True):
        while await status() != 401:
            assert time.perf_counter() < began + 10 * TARGET_SECONDS, "the revocation never arrived"
    return time.perf_counter() - began


async def report(title, site):
    async with aiohttp.ClientSession() as session:
        times = [await seconds_to_revoke(session, *site.replicas.values()) for _ in range(ROUNDS)]
    print(f"{title}: median {statistics.median(times) * 1000:.0f} ms, longest {max(times) * 1000:.0f} ms")
    return max(times)


async def longest_time(site):
    idle = await report("Idle", site)
    async with under_load(site, CLIENTS, pause=0.01):
        return max(idle, await report(f"With {CLIENTS} busy clients", site))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, installed(Path(folder)) as site:
        for name in "ab":
            site.start_replica(name, SETTINGS)
        site.open_accounts()
        if asyncio.run(longest_time(site)) > TARGET_SECONDS:
            sys.exit("llmflow missed its target")
