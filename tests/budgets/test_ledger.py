import asyncio
import errno
import os
import signal
import subprocess
import sys
import threading
import time

import orjson
import pytest
import time_machine
from django.db import OperationalError, connection
from django.db.models import Sum

from budgets.ledger import Ledger, positions, retention, segments, spool, writer
from budgets.ledger import replay as replaying
from budgets.ledger.store import store
from budgets.models import Rollup, ScopeSpend, Span, TeamRollup, UsageRecord
from budgets.periods import DAY
from llmflow.core.config.schema import Store
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from tests.support.configuration import model, pool
from tests.support.usage import kill, record, replay

pytestmark = pytest.mark.usefixtures("transactional_db")

KILLED_WRITER = """
import os, pathlib, signal, sys, django
django.setup()
from budgets.ledger.spool import Spool
from tests.support.usage import record
spool = Spool(pathlib.Path(sys.argv[1]), 100)
for _ in range(3):
    spool.reserve()
    spool.append(record(cost=5))
os.kill(os.getpid(), signal.SIGKILL)
"""


async def stored_cost(*, pruned=False):
    """The one total that every kind of rollup agrees on, and the records too unless some were deleted."""
    tables = [
        *([] if pruned else [UsageRecord.objects]),
        ScopeSpend.objects.filter(scope="team:nlp"),
        *(table.objects.filter(span=span) for table in (Rollup, TeamRollup) for span in Span),
    ]
    (cost,) = await run_query(lambda: {rows.aggregate(n=Sum("cost", default=0))["n"] for rows in tables})
    return cost


def line(**fields):
    return orjson.dumps(record(**fields)) + b"\n"


async def test_a_killed_process_has_its_records_replayed_once(tmp_path):
    environment = os.environ | {"DJANGO_SETTINGS_MODULE": "tests.settings", "TMPDIR": str(tmp_path)}
    folder = tmp_path / "spool"
    killed = subprocess.run([sys.executable, "-c", KILLED_WRITER, folder], env=environment, timeout=60)
    assert killed.returncode == -signal.SIGKILL
    (left,) = folder.iterdir()
    content = left.read_bytes()
    for _ in range(2):
        left.write_bytes(content)
        await replay(folder)
        assert (await stored_cost(), list(folder.iterdir())) == (15, [])


async def test_a_torn_line_loses_no_other_and_an_unreadable_one_is_kept(tmp_path):
    lines = [line(cost=1), b"{broken\n", b"\0" * 50 + line(cost=2), line(cost=4)[:40], b"\0" * 99]
    (tmp_path / "old.v1.spool").write_bytes(b"".join(lines))
    await replay(tmp_path)
    assert (await stored_cost(), [path.suffix for path in tmp_path.iterdir()]) == (3, [".damaged"])


def suffixes(folder):
    return sorted(path.suffix for path in folder.iterdir())


def logged(caplog):
    return [entry.getMessage() for entry in caplog.records if entry.levelname == "ERROR"]


@pytest.mark.parametrize(
    "bad",
    [
        {"team": None},
        {"tags": ["a"]},
        {"finished_at": 1e18},
        {"finished_at": None},
        {"id": {}},
        {"cost": "8"},
        {"cost": -8},
        {"cost": 0.5},
        {"streamed": "perhaps"},
        {"outcome": "unheard of"},
        {"prompt_tokens": 2**63},
    ],
    ids=str,
)
async def test_a_bad_line_is_named_and_keeps_back_no_other(tmp_path, caplog, bad):
    lines = [line(cost=1), line(cost=2), line(**{"cost": 8} | bad), line(cost=4)]
    (tmp_path / "old.v1.spool").write_bytes(b"".join(lines))
    await replay(tmp_path)
    assert (await stored_cost(), suffixes(tmp_path)) == (7, [".damaged"])
    assert ["old.v1.spool, line 3: " in message for message in logged(caplog)] == [True]


async def test_a_value_too_long_for_an_index_keeps_back_no_other(tmp_path):
    noise = "".join(f"{number**7 % 999983:x}" for number in range(4000))
    (tmp_path / "old.v1.spool").write_bytes(line(cost=1) + line(tags=noise) + line(cost=2))
    await replay(tmp_path)
    assert await stored_cost() == 3


@pytest.mark.parametrize(
    ("middle", "end", "cost", "left"),
    [
        (bytes(2000), bytes(99), 7, [".damaged"]),
        (bytes(2_000_000), b"", 7, [".damaged"]),
        (b"", line(cost=8)[:40], 7, [".damaged"]),
        (b"", line(cost=8)[:40] + bytes(99), 7, [".damaged"]),
        (line(cost=8)[:-1] + bytes(9), b"", 15, [".damaged"]),
        (b"", line(cost=8)[:-1] + bytes(99), 15, []),
        (b"\r\n", bytes(2_000_000), 7, []),
    ],
    ids=["zeroed", "long-zeroed", "cut", "cut-in-space", "zeroed-line-end", "no-line-end", "unused-space"],
)
async def test_only_zeros_at_the_end_are_unused_space(tmp_path, caplog, middle, end, cost, left):
    (tmp_path / "old.v1.spool").write_bytes(line(cost=1) + line(cost=2) + middle + line(cost=4) + end)
    await replay(tmp_path)
    assert (await stored_cost(), suffixes(tmp_path), len(logged(caplog))) == (cost, left, len(left))


async def test_a_file_is_kept_as_damaged_also_when_its_writer_skipped_the_line_and_died(tmp_path):
    ledger = Ledger(tmp_path, Store())
    ledger.reserve()
    ledger.append(record(prompt_tokens=2**63))
    await ledger.flush()
    kill(ledger)
    await replay(tmp_path)
    assert suffixes(tmp_path) == [".damaged"]


async def test_zeros_in_a_living_writers_file_are_damage_and_leave_no_backlog(tmp_path):
    ledger = Ledger(tmp_path, Store())
    for cost in (1, 2, 4):
        ledger.reserve()
        ledger.append(record(cost=cost))
    content = (path := ledger.spool.current.path).read_bytes()
    path.write_bytes(content[: content.index(b"\n") + 1].ljust(len(content), b"\0"))
    await ledger.flush()
    ledger.spool.close()
    assert (await stored_cost(), ledger.spool.backlog, suffixes(tmp_path)) == (1, 0, [".damaged"])


async def test_a_replica_back_after_the_retention_adds_only_what_it_had_not_stored(tmp_path):
    ledger, long_ago = Ledger(tmp_path, Store()), time.time() - 2 * DAY
    await run_query(store, [record(cost=1000, finished_at=long_ago) for _ in range(5)])
    for _ in range(20):
        ledger.reserve()
        ledger.append(record(cost=1, finished_at=long_ago))
    await ledger.flush()
    ledger.reserve()
    ledger.append(record(cost=100, finished_at=long_ago))
    kill(ledger)
    (left,) = tmp_path.iterdir()
    content = left.read_bytes()
    # The second time, as when the machine's disk is restored from a copy.
    for _ in range(2):
        await retention.prune(DAY)
        left.write_bytes(content)
        await replay(tmp_path)
        assert (await stored_cost(pruned=True), suffixes(tmp_path)) == (5120, [])


@pytest.mark.parametrize("stored", [0, 3, 7, 9])
async def test_a_released_spool_whose_records_were_deleted_adds_only_the_rest(tmp_path, stored):
    ages = [3 * DAY] * 4 + [2 * DAY] * 2 + [0] * 3
    records = [record(cost=5, finished_at=time.time() - age) for age in ages]
    await run_query(store, records[:stored])
    for _ in range(2):
        await retention.prune(DAY)
        (tmp_path / "old.v1.spool").write_bytes(b"".join(orjson.dumps(one) + b"\n" for one in records))
        await replay(tmp_path)
        assert (await stored_cost(pruned=True), suffixes(tmp_path)) == (45, [])


async def test_stored_lines_leave_a_quiet_gateways_spool_within_the_hour(tmp_path):
    ledger = Ledger(tmp_path, Store())
    ledger.reserve()
    ledger.append(record())
    await ledger.flush()
    with time_machine.travel(time.time() + 3600):
        await ledger.flush()
    assert [path.read_bytes().strip(b"\0") for path in tmp_path.iterdir()] == [b""]
    ledger.spool.close()


async def test_a_commit_that_only_seemed_to_fail_counts_once_even_if_pruned_since(tmp_path, monkeypatch):
    async def commit_then_time_out(*call):
        await run_query(*call)
        raise DatabaseUnavailable("no answer")

    ledger = Ledger(tmp_path, Store())
    ledger.reserve()
    ledger.append(record(cost=5, finished_at=time.time() - 2 * DAY))
    with monkeypatch.context() as patch, pytest.raises(DatabaseUnavailable):
        patch.setattr(writer, "run_query", commit_then_time_out)
        await ledger.flush()
    await retention.prune(DAY)
    await ledger.flush()
    assert (await stored_cost(pruned=True), ledger.spool.backlog) == (5, 0)
    ledger.spool.close()


async def test_two_processes_that_replay_copies_of_one_file_at_once_store_it_once(tmp_path, monkeypatch):
    content, folders = b"".join(line(cost=1) for _ in range(10)), [tmp_path / "a", tmp_path / "b"]
    together = threading.Barrier(2, timeout=60)

    def in_step(source):
        together.wait()
        return positions.advancing(source)

    monkeypatch.setattr(replaying, "advancing", in_step)
    for folder in folders:
        folder.mkdir()
        (folder / "copy.v2.spool").write_bytes(content)
    await asyncio.gather(*map(replay, folders))
    assert (await stored_cost(), suffixes(folders[0]), suffixes(folders[1])) == (10, [], [])


def test_records_are_committed_durably_whatever_the_servers_setting(settings):
    def value(statement):
        with connection.cursor() as cursor:
            return cursor.execute(statement).fetchone()[0]

    if connection.vendor == "sqlite":
        assert "PRAGMA synchronous=FULL" in settings.DATABASES["default"]["OPTIONS"]["init_command"]
        return
    value("SELECT set_config('synchronous_commit', 'off', false)")
    try:
        with positions.advancing("a file"):
            assert value("SHOW synchronous_commit") == "on"
    finally:
        value("SELECT set_config('synchronous_commit', NULL, false)")


async def test_a_living_writer_keeps_its_spool_and_deletes_what_is_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "SEGMENT_BYTES", 1000)
    ledger = Ledger(tmp_path, Store())
    first = ledger.spool.current.path
    for _ in range(120):
        ledger.reserve()
        ledger.append(record(cost=1))
    await replay(tmp_path)
    assert await stored_cost() == 0
    await ledger.flush()
    assert (await stored_cost(), first.exists(), ledger.spool.backlog) == (120, False, 0)
    ledger.spool.close()


async def test_records_wait_out_the_database_and_a_full_spool_gives_503(start_gateway, engine, monkeypatch):
    def down(records):
        raise OperationalError("the database is down")

    gateway = await start_gateway(pool(), model(engine.url), "store { queue_size = 2 }")
    with monkeypatch.context() as patch:
        patch.setattr(replaying, "store", down)
        assert [(await gateway.chat()).status for _ in range(3)] == [200, 200, 503]
        with pytest.raises(DatabaseUnavailable):
            await gateway.gateway.ledger.flush()
        assert (await gateway.get("/healthz")).status == 503
    assert [row.status for row in await gateway.records()] == [200, 200, 503]
    assert (await gateway.chat()).status == 200


async def test_a_full_disk_refuses_a_request_before_it_runs(gateway, engine, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    # More than the spool has taken in advance.
    monkeypatch.setattr("budgets.ledger.spool.MAX_RECORD_BYTES", 2 * segments.GROWTH_BYTES)
    monkeypatch.setattr(segments, "_allocate", full)
    reply = await gateway.chat()
    assert (reply.status, reply.error["code"], engine.received) == (503, "accounting_unavailable", [])
