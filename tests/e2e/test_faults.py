"""The table in docs/explanation/failures.md: each fault in turn, under load, on one installation.

Leaving `under_load` checks that every whole answer is in the ledger once, and that nothing is still held.
"""

import asyncio
import contextlib
import resource

import psutil
import pytest

from budgets.ledger.segments import SUFFIX
from budgets.ledger.spool import MAX_RECORD_BYTES
from tests.support.clock import eventually
from tests.support.installation import Result, installed, under_load, workers_of

pytestmark = pytest.mark.long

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


async def running_stream(traffic, name, **fields):
    """It is sent again if it is refused, since a worker may still be recovering from the last fault."""

    async def begun():
        result = Result(name)
        sending = asyncio.create_task(traffic.send(name, result=result, stream=True, **fields))
        await eventually(lambda: result.started or sending.done())
        return result.started and sending

    return await eventually(begun)


async def running_streams(traffic, name, count=4, max_tokens=40, **fields):
    streams = (running_stream(traffic, name, max_tokens=max_tokens, **fields) for _ in range(count))
    return await asyncio.gather(*streams)


async def endings(requests):
    return {result.ending for result in await asyncio.gather(*requests)}


def has_a_spool(worker):
    return any(file.path.endswith(SUFFIX) for file in worker.open_files())


async def test_a_killed_worker_is_replaced_and_its_spool_replayed(site):
    replica = site.replicas["closed"]
    async with busy(site) as traffic:
        streams = await running_streams(traffic, "closed", count=16)
        # While this lock is held records cannot be stored, so the victim dies with some in its spool.
        with site.ledger_locked():
            await asyncio.gather(*(traffic.send("closed") for _ in range(16)))
            victim = max(workers_of(replica), key=lambda worker: worker.num_fds())
            victim.kill()
        assert await endings(streams) <= {"whole", None}
        await eventually(lambda: sum(map(has_a_spool, set(workers_of(replica)) - {victim})) == 2, timeout=90)
    await eventually(lambda: "replaying" in replica.log.read_text())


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
    assert {result.ending for result in others} <= {"whole", "left", None}


async def test_without_redis_new_requests_are_refused_and_streams_finish(site):
    async with busy(site) as traffic:
        streams = await running_streams(traffic, "closed")
        site.redis.stop()
        try:
            await traffic.sees("redis_unavailable")
            assert await endings(streams) == {"whole"}
        finally:
            await asyncio.to_thread(site.redis.start)


async def test_an_emptied_redis_is_rebuilt_from_the_replicas_and_the_ledger(site):
    async with busy(site) as traffic:
        streams = await running_streams(traffic, "closed")
        site.redis.empty()
        assert await endings(streams) == {"whole"}

    def counts_what_the_ledger_holds():
        ((stored,),) = site.query("SELECT sum(cost) FROM budgets_scopespend WHERE scope = 'team:nlp'")
        (budget,) = site.usage(site.replicas["open"], site.keys[0])["budgets"]
        return round(budget["spent"] * 10**9) == stored

    await eventually(counts_what_the_ledger_holds)


async def test_an_engine_killed_in_mid_stream_ends_its_streams_with_an_error_and_is_avoided(site):
    async with busy(site) as traffic:
        # These are silent after their first token, so only the fault can end them.
        streams = await running_streams(traffic, "open", count=12, user="hold")
        site.engines[0].kill()
        await eventually(lambda: any(stream.done() for stream in streams))
        await traffic.sees("whole")
        broken = [stream.result() for stream in streams if not stream.cancel()]
        assert len(broken) < 12 and {result.ending for result in broken} == {"upstream_unreachable"}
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
            # More at once than the space that the spool has taken in advance can hold.
            with site.engines_paused():
                count = size // MAX_RECORD_BYTES + 1
                requests = [asyncio.create_task(traffic.send("open")) for _ in range(count)]
                await eventually(lambda: any(request.done() for request in requests))
            assert await endings(requests) == {"whole", "accounting_unavailable"}
        finally:
            process.rlimit(resource.RLIMIT_FSIZE, before)


async def test_a_rolling_restart_cuts_no_stream(site):
    async with busy(site) as traffic:
        for name, settings in REPLICAS.items():
            streams = await running_streams(traffic, name, max_tokens=30)
            assert await asyncio.to_thread(site.replicas[name].stop) == 0
            assert await endings(streams) == {"whole"}
            await traffic.sees("whole", on=set(REPLICAS) - {name})
            await asyncio.to_thread(site.start_replica, name, *settings)
            await traffic.sees("whole", on=[name])
