import errno
import os
import signal
import subprocess
import sys

import orjson
import pytest
from django.db import OperationalError
from django.db.models import Sum

from budgets.ledger import Ledger, segments, spool, writer
from budgets.models import Rollup, ScopeSpend, Span, TeamRollup, UsageRecord
from llmflow.core.config.schema import Store
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from tests.support.configuration import model, pool
from tests.support.usage import record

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


async def replay(folder):
    ledger = Ledger(folder, Store(batch_size=2))
    ledger.spool.adopt_orphans()
    await ledger.flush()
    ledger.spool.close()


async def stored_cost():
    """The one total that the records and every kind of rollup agree on."""
    tables = [
        UsageRecord.objects,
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


async def test_a_record_that_the_database_cannot_hold_keeps_back_no_other(tmp_path):
    lines = [line(cost=1), line(cost=8, prompt_tokens=2**63), line(cost=2)]
    (tmp_path / "old.v1.spool").write_bytes(b"".join(lines))
    await replay(tmp_path)
    assert (await stored_cost(), [path.suffix for path in tmp_path.iterdir()]) == (3, [".damaged"])


async def test_a_living_writer_keeps_its_spool_and_deletes_what_is_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "SEGMENT_BYTES", 1000)
    ledger = Ledger(tmp_path, Store())
    first = ledger.spool.current.path
    for _ in range(120):
        ledger.append_if_room(record(cost=1))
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
        patch.setattr(writer, "store", down)
        assert [(await gateway.chat()).status for _ in range(3)] == [200, 200, 503]
        with pytest.raises(DatabaseUnavailable):
            await gateway.gateway.ledger.flush()
        assert (await gateway.get("/healthz")).status == 503
    assert len(await gateway.records()) == 2
    assert (await gateway.chat()).status == 200


async def test_a_full_disk_refuses_a_request_before_it_runs(gateway, engine, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(segments, "_allocate", full)
    reply = await gateway.chat()
    assert (reply.status, reply.error["code"], engine.received) == (503, "accounting_unavailable", [])
