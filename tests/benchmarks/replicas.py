"""What a request costs with one scheduler for many replicas. Exits with 1 if a target is missed."""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time

import uvloop

from llmflow.server.open_files import allow_many_sockets
from tests.benchmarks.rig import contenders, measures
from tests.benchmarks.rig.load import chat_request

SLOTS, WAITERS, SECONDS = 16, 1000, 10
MOST_CPU_RATIO, MOST_LATENCY_RATIO = 1.3, 1.25


async def cpu_per_request(entrance, *others):
    """In ms, for `entrance`, which takes the requests, and for each of the others, with the queue full."""
    answered = 0

    async def keep_calling(client, key):
        nonlocal answered
        request = chat_request(key, user="slow")
        while True:
            await client.call(request)
            answered += 1

    async with measures.connections(entrance, 0) as clients:
        callers = []
        for key in entrance.some_keys(SLOTS + WAITERS):
            # One at a time, so that they spread over the workers.
            clients.append(await measures.Client.connect(entrance.port))
            callers.append(asyncio.create_task(keep_calling(clients[-1], key)))
            await asyncio.sleep(0.002)
        await asyncio.sleep(5)
        everyone = [entrance, *others]
        before, first, began = [each.cpu_seconds() for each in everyone], answered, time.monotonic()
        await asyncio.wait(callers, timeout=SECONDS, return_when=asyncio.FIRST_EXCEPTION)
        count, seconds = answered - first, time.monotonic() - began
        used = [
            (each.cpu_seconds() - then) / count * 1e3 for each, then in zip(everyone, before, strict=True)
        ]
        (pool,) = entrance.admin("GET", "/admin/fairshare").json()["data"]
        for caller in callers:
            if caller.done():
                caller.result()
            caller.cancel()
    print(f"{entrance.name}: {count / seconds:.0f} requests a second, {pool['queued']} waiting")
    return used


async def compare_workers(rig):
    totals = {}
    for workers in (2, 12):
        settings, redis = rig.shared_services()
        gateway = rig.llmflow(f"{workers} workers", settings, f"workers = {workers}", slots=SLOTS)
        await measures.until_idle(gateway)
        own, of_redis = await cpu_per_request(gateway, redis)
        print(f"  CPU for a request: {own:.2f} ms in the workers and {of_redis:.2f} ms in Redis")
        totals[workers] = own + of_redis
        gateway.stop()
    print(f"12 workers / 2 workers: {totals[12] / totals[2]:.2f} (at most {MOST_CPU_RATIO})")
    return totals[12] / totals[2] <= MOST_CPU_RATIO


async def measure_scheduler(rig):
    settings, redis = rig.shared_services()
    scheduler, other = (rig.llmflow(name, settings, slots=SLOTS) for name in ("scheduler", "another replica"))
    _, own, of_redis = await cpu_per_request(other, scheduler, redis)
    for name, used in (("The scheduler", own), ("Redis", of_redis)):
        print(f"  {name}: {used:.3f} ms for a request, or {1e3 / used:,.0f} a second on one core")
    return True


async def compare_latency(rig):
    release = rig.llmflow("the release", rig.shared_services()[0], manage=rig.release())
    settings, _ = rig.shared_services()
    ours = [rig.llmflow(name, settings) for name in ("the scheduler", "another replica")]
    assert 'llmflow_schedules_pool{pool="main"} 1' in ours[0].admin("GET", "/metrics").text
    passes = [await measures.added_latency(rig.direct, [release, *ours], 400) for _ in range(3)]
    added = {name: statistics.median(each[name][0] for each in passes) for name in passes[0]}
    for name, seconds in added.items():
        print(f"Added p50 on {name}: {seconds * 1e3:.2f} ms, {seconds / added[release.name]:.2f} times")
    return max(added.values()) <= added[release.name] * MOST_LATENCY_RATIO


def run(part):
    with tempfile.TemporaryDirectory() as folder, contenders.Rig(folder) as rig:
        return uvloop.run(part(rig))


if __name__ == "__main__":
    parts = {"workers": compare_workers, "scheduler": measure_scheduler, "latency": compare_latency}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    allow_many_sockets()
    verdicts = [run(part) for name, part in parts.items() if only in (None, name)]
    sys.exit(0 if all(verdicts) else 1)
