"""The table in docs/failures.md: each fault in turn, under load, on one installation.

Leaving `under_load` checks that every whole answer is in the ledger once, and that nothing is still held.
"""

import asyncio
import contextlib
import resource

import psutil
import pytest

from tests.support.clock import eventually
from tests.support.installation import Result, installed, under_load, workers_of

QUICK = """
budget_refresh = "500ms"
key_cache_ttl  = "500ms"
health {
  interval = "200ms"
  cooldown = "200ms"
}
"""
# "closed" has two workers and fails closed. "open" has one, and serves on without the database.
REPLICAS = {"closed": (QUICK + "workers = 2", ""), "open": (QUICK, "fail_closed = false")}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with installed(tmp_path_factory.mktemp("faults")) as site:
        for name, settings in REPLICAS.items():
            site.start_replica(name, *settings)
        site.open_accounts()
        yield site


@contextlib.asynccontextmanager
async def busy(site):
    """It serves before the fault, and by itself again afterwards."""
    async with under_load(site, clients=6, pause=0.03) as traffic:
        await traffic.sees("whole")
        yield traffic
        await traffic.sees("whole")


async def running_streams(traffic, name, count=4, tokens=60):
    """Await what it returns for their results."""
    results = [Result(name) for _ in range(count)]
    sending = asyncio.gather(
        *(traffic.send(name, result=one, stream=True, max_tokens=tokens) for one in results)
    )
    await eventually(lambda: all(result.started or result.ending for result in results))
    return sending


def endings(results):
    return {result.ending for result in results}


async def test_a_killed_worker_is_replaced_and_its_spool_replayed(site):
    replica = site.replicas["closed"]
    async with busy(site) as traffic:
        streams = await running_streams(traffic, "closed", count=16)
        # While this lock is held records cannot be stored, so the victim dies with some in its spool.
        with site.ledger_locked():
            await asyncio.gather(*(traffic.send("closed") for _ in range(16)))
            victim = max(workers_of(replica), key=lambda worker: worker.num_fds())
            victim.kill()
        assert endings(await streams) <= {"whole", None}
        await eventually(lambda: len(set(workers_of(replica)) - {victim}) == 2)
    assert "replaying" in replica.log.read_text()


@pytest.mark.parametrize(("fail", "mend"), [("stop", "start"), ("freeze", "thaw")])
async def test_without_postgres_known_keys_are_served_until_it_fails_closed(site, fail, mend):
    async with busy(site) as traffic:
        await asyncio.to_thread(getattr(site.postgres, fail))
        try:
            await traffic.sees("budgets_unavailable", on=["closed"])
            # By now the keys are past `key_cache_ttl`.
            await traffic.sees("whole", on=["open"])
            unknown = await traffic.send("open", key=f"llmf-unknown-{fail}")
            assert (unknown.status, unknown.ending) == (503, "database_unavailable")
        finally:
            await asyncio.to_thread(getattr(site.postgres, mend))
    others = [result for result in traffic.results if result.replica == "open" and result is not unknown]
    assert endings(others) <= {"whole", "left", None}


async def test_without_redis_new_requests_are_refused_and_streams_finish(site):
    async with busy(site) as traffic:
        streams = await running_streams(traffic, "closed")
        site.redis.stop()
        try:
            await traffic.sees("redis_unavailable")
            assert endings(await streams) == {"whole"}
        finally:
            await asyncio.to_thread(site.redis.start)


async def test_an_emptied_redis_is_rebuilt_from_the_replicas_and_the_ledger(site):
    async with busy(site) as traffic:
        streams = await running_streams(traffic, "closed")
        ((spent,),) = site.query("SELECT sum(cost) FROM budgets_scopespend WHERE scope = 'team:nlp'")
        site.redis.empty()
        assert endings(await streams) == {"whole"}
    (budget,) = site.usage(site.replicas["open"], site.keys[0])["budgets"]
    assert budget["spent"] * 10**9 > spent


async def test_an_engine_killed_in_mid_stream_ends_its_streams_with_an_error_and_is_avoided(site):
    async with busy(site) as traffic:
        streams = await running_streams(traffic, "open", count=12)
        site.engines[0].kill()
        broken = [result for result in await streams if not result.whole]
        assert 0 < len(broken) < 12 and endings(broken) == {"upstream_unreachable"}
        await traffic.sees("whole")
        site.engines[0] = await asyncio.to_thread(site.start_engine, 0)
    outcomes = dict(site.query("SELECT id, outcome FROM budgets_usagerecord WHERE cost > 0"))
    assert {outcomes.get(result.id) for result in broken} == {"partial"}


async def test_a_full_disk_refuses_new_requests_and_loses_no_running_one(site):
    """RLIMIT_FSIZE stands for the disk: the kernel refuses to grow the spool, and it needs no rights."""
    replica = site.replicas["open"]
    process = psutil.Process(replica.process.pid)
    before = process.rlimit(resource.RLIMIT_FSIZE)
    async with busy(site) as traffic:
        size = max(path.stat().st_size for path in (site.folder / "open/data/spool").iterdir())
        process.rlimit(resource.RLIMIT_FSIZE, (size + 1, before[1]))
        try:
            # More than the space that the spool has taken in advance can hold.
            results = await (await running_streams(traffic, "open", count=64))
        finally:
            process.rlimit(resource.RLIMIT_FSIZE, before)
        assert endings(results) == {"whole", "accounting_unavailable"}


async def test_a_rolling_restart_cuts_no_stream(site):
    async with busy(site) as traffic:
        for name, settings in REPLICAS.items():
            streams = await running_streams(traffic, name, tokens=30)
            assert await asyncio.to_thread(site.replicas[name].stop) == 0
            assert endings(await streams) == {"whole"}
            await traffic.sees("whole", on=set(REPLICAS) - {name})
            await asyncio.to_thread(site.start_replica, name, *settings)
            await traffic.sees("whole", on=[name])
