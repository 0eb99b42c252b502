"""What a kill or a power cut leaves of a request."""

import asyncio
import errno
import os
import shutil
import threading
from pathlib import Path

import pytest
from django.db import OperationalError

from budgets.ledger import replay as replaying
from budgets.ledger import syncing, writer
from budgets.models import UsageRecord
from llmflow.core.db.queries import run_query
from proxy.pipeline import unrecorded
from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool
from tests.support.engine import after, delta, error, in_turn, never, stream, usage
from tests.support.usage import replay


class Disk:
    """Watches syncs. Clear `working` to make it hang, or set `failure` to make the next one fail."""

    def __init__(self):
        self.synced, self.failure, self.working = [], None, threading.Event()
        self.working.set()

    def fsync(self, descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        records = path.read_bytes().count(b"\n") if path.is_file() else None
        self.working.wait(60)
        if failure := self.failure:
            self.failure = None
            raise failure
        self.synced.append((path.suffix or path.name, records))


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", (disk := Disk()).fsync)
    monkeypatch.setattr(os, "fdatasync", disk.fsync)
    yield disk
    disk.working.set()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def gateway(start_gateway, engine, clock, monkeypatch):
    """Nothing is noted, synced or stored by a timer."""
    for module, period in ((writer, "FLUSH_SECONDS"), (writer, "SYNC_SECONDS"), (unrecorded, "NOTE_SECONDS")):
        monkeypatch.setattr(module, period, 3600)
    return await start_gateway('budget_refresh = "1h"', pool(capacity=8), model(engine.url), clock=clock)


async def records_after_a_kill(gateway, tmp_path):
    await gateway.gateway.unrecorded.note_progress()
    await replay(shutil.copytree(tmp_path / "data/spool", tmp_path / "left"))
    return await run_query(lambda: list(UsageRecord.objects.all()))


async def test_a_stream_that_a_kill_cuts_short_is_charged_as_far_as_noted(gateway, engine, clock, tmp_path):
    engine.reply = stream(*(delta("word", counts=usage(10, n + 1)) for n in range(201)), asyncio.Event())
    reply = gateway.chat(stream=True)
    await reply.until(b"word", 201)
    clock.advance(10)
    (record,) = await records_after_a_kill(gateway, tmp_path)
    assert (record.id, record.outcome, record.estimated) == (reply.headers["x-request-id"], "partial", True)
    assert (record.prompt_tokens, record.completion_tokens, record.cost) == (10, 201, 2_020_000)
    assert (record.total_ms, record.error_code) == (10_000, "gateway_stopped")


async def test_a_plain_request_is_noted_too_but_not_a_young_one(gateway, engine, clock, tmp_path):
    engine.reply = never()
    gateway.chat()
    await eventually(lambda: engine.running)
    clock.advance(10)
    gateway.chat()
    await eventually(lambda: engine.running == 2)
    (record,) = await records_after_a_kill(gateway, tmp_path)
    assert (record.outcome, record.estimated, record.completion_tokens) == ("partial", True, 50)


async def test_a_noted_request_that_ends_leaves_only_its_own_record(gateway, engine, clock, tmp_path):
    engine.reply = after(gate := asyncio.Event())
    reply = gateway.chat()
    await eventually(lambda: engine.running)
    clock.advance(10)
    await gateway.gateway.unrecorded.note_progress()
    gate.set()
    await reply
    (record,) = await records_after_a_kill(gateway, tmp_path)
    assert (record.outcome, record.cost, gateway.gateway.unrecorded.running) == ("completed", 40_000, set())


async def test_a_kill_does_not_charge_for_an_attempt_that_was_made_again(gateway, engine, clock, tmp_path):
    engine.reply = in_turn(after(gate := asyncio.Event(), error(503)), never())
    gateway.chat()
    await eventually(lambda: engine.running)
    clock.advance(10)
    await gateway.gateway.unrecorded.note_progress()
    gate.set()
    await eventually(lambda: len(engine.received) == 2)
    (record,) = await records_after_a_kill(gateway, tmp_path)
    assert (record.attempts, record.completion_tokens) == (2, 0)


async def test_a_kill_while_the_tokenizer_is_asked_leaves_the_estimate(gateway, engine, tmp_path):
    engine.reply, engine.tokenizer = never(), after(gate := asyncio.Event(), error(404))
    reply = gateway.chat()
    await eventually(lambda: engine.running)
    await reply.disconnect()
    (record,) = await records_after_a_kill(gateway, tmp_path)
    gate.set()
    assert (record.outcome, record.estimated, record.cost > 0) == ("aborted", True, True)


async def slow_requests(gateway, engine, clock, count=1, **fields):
    """They have each taken 100 ms, and are about to end."""
    engine.reply = after(gate := asyncio.Event())
    replies = [gateway.chat(**fields) for _ in range(count)]
    await eventually(lambda: engine.running == count)
    clock.advance(0.1)
    gate.set()
    return replies


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_record_and_its_folders_are_synced_before_the_last_byte(
    gateway, engine, clock, disk, streamed
):
    (reply,), seen = await slow_requests(gateway, engine, clock, stream=streamed), []
    reply.on_last_byte = lambda: seen.extend(disk.synced)
    assert ((await reply).status, seen) == (200, [(".spool", 1), ("spool", None), ("data", None)])


async def test_requests_that_end_together_share_a_sync_and_hold_no_slot(gateway, engine, clock, disk):
    disk.working.clear()
    replies = await slow_requests(gateway, engine, clock, 6)
    await eventually(lambda: gateway.gateway.ledger.spool.backlog == 6)
    (main,) = (await gateway.admin("GET", "fairshare")).json()["data"]
    assert (main["inflight"], {reply.status for reply in replies}) == (0, {None})
    disk.working.set()
    assert [(await reply).status for reply in replies] == [200] * 6
    *earlier, last = [records for name, records in disk.synced if name == ".spool"]
    assert len(earlier) <= 1 and last == 6


@pytest.mark.parametrize("fault", ["fails", "hangs"])
async def test_without_a_sync_the_last_byte_waits_for_the_database(
    gateway, engine, clock, disk, monkeypatch, fault
):
    if fault == "fails":
        disk.failure = OSError(errno.EIO, "Input/output error")
    else:
        monkeypatch.setattr(syncing, "DEADLINE_SECONDS", 0.01)
        disk.working.clear()
    (reply,) = await slow_requests(gateway, engine, clock)
    assert ((await reply).status, await run_query(UsageRecord.objects.count)) == (200, 1)


async def test_an_answer_that_neither_the_disk_nor_the_database_took_is_not_whole(
    gateway, engine, clock, disk, monkeypatch
):
    def down(records):
        raise OperationalError("the database is down")

    monkeypatch.setattr(replaying, "store", down)
    disk.failure = OSError(errno.EIO, "Input/output error")
    (reply,) = await slow_requests(gateway, engine, clock)
    assert ((await reply).status, reply.error["code"]) == (503, "accounting_unavailable")
    # A new file has taken the place of the one that failed.
    (reply,) = await slow_requests(gateway, engine, clock)
    assert (await reply).status == 200


async def test_no_cost_is_settled_before_its_record_is_spooled(gateway, monkeypatch):
    spooled = []

    async def settle(*arguments):
        spooled.append(gateway.gateway.ledger.spool.backlog)

    monkeypatch.setattr(gateway.gateway.counters, "settle", settle)
    await gateway.chat(key=await gateway.new_key(rpm=5))
    assert spooled == [1]
