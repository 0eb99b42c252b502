"""A running request's notes in the spool become a record only if its process dies without one."""

import errno
import itertools
import time

import pytest
from django.db.models import Sum

from budgets.ledger import Ledger, retention, segments, spool
from budgets.models import Rollup, Span
from budgets.periods import DAY
from llmflow.core.config.schema import Store
from llmflow.core.db.queries import run_query
from tests.support.usage import kill, record, replay

pytestmark = pytest.mark.usefixtures("transactional_db")


async def totals():
    """The requests and their cost. The records are deleted first, so that no replay can go by their IDs."""
    await retention.prune(DAY)
    hours = Rollup.objects.filter(span=Span.HOUR)
    return await run_query(
        lambda: tuple(hours.aggregate(n=Sum("requests", default=0), sum=Sum("cost", default=0)).values())
    )


def old(id, cost):
    return record(id=id, cost=cost, finished_at=time.time() - 2 * DAY)


async def test_only_a_dead_processs_latest_note_is_recorded_and_only_once(tmp_path):
    ledger = Ledger(tmp_path, Store())
    for cost in (1, 2, 4):
        ledger.note(old("cut", cost))
    await ledger.flush()
    await replay(tmp_path)
    assert (await totals(), ledger.spool.backlog) == ((0, 0), 0)
    kill(ledger)
    (left,) = tmp_path.iterdir()
    content = left.read_bytes()
    for _ in range(2):
        left.write_bytes(content)
        await replay(tmp_path)
        assert (await totals(), list(tmp_path.iterdir())) == ((1, 4), [])


@pytest.mark.parametrize("batch_size", [1, 500])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
async def test_a_note_never_stands_for_a_request_with_a_record(tmp_path, monkeypatch, order, batch_size):
    monkeypatch.setattr(spool, "SEGMENT_BYTES", 1)
    ledger = Ledger(tmp_path / "spool", Store())
    for id in ("early", "late", "cut"):
        ledger.note(old(id, 1))
    ledger.reserve()
    ledger.append(old("early", 10))
    ledger.spool.rotate()
    ledger.note(old("cut", 1000))
    ledger.spool.rotate()
    ledger.reserve()
    ledger.append(old("late", 100))
    kill(ledger)
    files, replaying = [segment.path for segment in ledger.spool.segments()], tmp_path / "replaying"
    replaying.mkdir()
    for number in order:
        files[number].rename(replaying / files[number].name)
        await replay(replaying, batch_size)
        await totals()
    assert await totals() == (3, 1110)


async def test_a_note_outlives_the_file_that_it_was_first_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "SEGMENT_BYTES", 1)
    ledger = Ledger(tmp_path, Store())
    first = ledger.spool.current.path
    ledger.note(old("cut", 7))
    await ledger.flush()
    ledger.spool.close()
    assert not first.exists()
    await replay(tmp_path)
    assert await totals() == (1, 7)


def test_on_a_full_disk_notes_leave_the_room_for_records_alone(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    ledger = Ledger(tmp_path, Store())
    assert ledger.reserve()
    taken = ledger.spool.current.path.stat().st_size
    monkeypatch.setattr(segments, "_allocate", full)
    assert not all(ledger.note(old("long", 1)) for _ in range(1000))
    assert taken - ledger.spool.current.size >= spool.MAX_RECORD_BYTES
    kill(ledger)
