"""One result and one charge for each line, whatever fails. tests/e2e/batches kills real processes."""

import time

import pytest
from django.db import OperationalError
from django.db.models import F

from llmflow.core.db.queries import run_query
from proxy.batches.models import Batch, File, LineResult
from proxy.batches.running import finishing, results
from proxy.limits.counters import Admission
from tests.support.batches import requests, submit
from tests.support.clock import eventually
from tests.support.usage import put_budget

LINE_COST = 40_000


async def balance(harness):
    gateway = harness.gateway
    (only,) = await gateway.counters.balances(gateway.budgets.caps(["team:nlp"], "", time.time()))
    return only


async def counts_each_line_once(gateway, batch, count):
    await batch.has_one_answer_and_one_record_for_each_of(count)
    await eventually(lambda: not gateway.gateway.batches.runs)
    assert await balance(gateway) == (count * LINE_COST, 0)
    assert (await run_query(Batch.objects.get)).cost == count * LINE_COST


class Failing:
    """Stands in for a function, and fails before or after calling it for as long as it `is_on`."""

    def __init__(self, monkeypatch, module, name, *, afterwards=False):
        self.is_on, self.failures, self._afterwards = True, 0, afterwards
        self._real = getattr(module, name)
        monkeypatch.setattr(module, name, self)

    def __call__(self, *arguments):
        if not self.is_on:
            return self._real(*arguments)
        if self._afterwards:
            self._real(*arguments)
        self.failures += 1
        raise OperationalError("database or disk is full")


@pytest.mark.parametrize("name", ["store", "_store"], ids=["rolled back", "committed all the same"])
async def test_a_transaction_that_fails_is_repeated_and_no_line_starts_meanwhile(
    start, engine, valve, shared, monkeypatch, name
):
    gateway = await start(shared)
    await put_budget(gateway, 1)
    fault = Failing(monkeypatch, results, name, afterwards=True)
    valve.let(1)
    batch = await submit(gateway, requests(30, max_tokens=3))
    await batch.waiting_for("database_unavailable")
    valve.let()
    await eventually(lambda: not gateway.gateway.batches.is_busy)
    assert len(engine.received) <= 8
    stored = len(engine.received) if name == "_store" else 0
    await eventually(lambda: run_query(lambda: LineResult.objects.count() == stored))
    assert len(await gateway.records()) == stored
    fault.is_on = False
    await counts_each_line_once(gateway, batch, 30)
    assert len(engine.received) == 30


async def test_a_lines_cost_adds_to_what_another_replica_has_yet_to_store(start, shared):
    gateway = await start(shared)
    await put_budget(gateway, 5.5 * LINE_COST / 1e9)
    await gateway.gateway.budgets.require_current(["team:nlp"])
    caps = gateway.gateway.budgets.caps(["team:nlp"], "", time.time())
    await gateway.gateway.counters.settle(Admission("elsewhere", ()), 0, caps, 4 * LINE_COST)
    batch = await submit(gateway, requests(8, max_tokens=3))
    await batch.waiting_for("insufficient_quota")
    await batch.cancel()
    assert len(await batch.lines("output")) == 2
    assert await balance(gateway) == (6 * LINE_COST, 0)


async def test_a_deposed_gateway_stores_and_counts_nothing_more(start, engine, shared, monkeypatch):
    gateway = await start(shared)
    await put_budget(gateway, 1)
    real, stored_when_deposed = results._store, []

    def deposed_once(batch, some):
        if not stored_when_deposed:
            Batch.objects.update(lease_number=F("lease_number") + 1, lease_until=F("created_at"))
            try:
                real(batch, some)
            finally:
                stored_when_deposed.append(LineResult.objects.count())
        real(batch, some)

    monkeypatch.setattr(results, "_store", deposed_once)
    batch = await submit(gateway, requests(12, max_tokens=3))
    await counts_each_line_once(gateway, batch, 12)
    assert (stored_when_deposed, len(engine.received) > 12) == ([0], True)


async def test_after_a_stop_only_the_unfinished_lines_run_again(start, engine, valve, shared):
    first = await start(shared)
    await put_budget(first, 1)
    valve.let(3)
    batch = await submit(first, requests(12, max_tokens=3), key=first.key)
    await eventually(lambda: len(engine.received) == 7)
    first.gateway.stop_admitting()
    valve.let(2)
    await eventually(lambda: len(first.gateway.open_requests.by_id) == 2)
    batch.gateway = await start(shared)
    await eventually(lambda: engine.cancelled == 2)
    valve.let()
    await counts_each_line_once(batch.gateway, batch, 12)
    assert len(engine.received) == 14


@pytest.mark.long
async def test_a_stop_does_not_give_away_the_lines_of_a_cancelled_batch(start, engine, valve):
    first = await start()
    batch = await submit(first, requests(10), key=first.key)
    await eventually(lambda: engine.running == 4)
    await batch.cancel()
    await eventually(lambda: len(first.gateway.open_requests.by_id) == 4)
    batch.gateway = await start()
    assert len(await batch.lines("error")) == 10
    assert [record.cost > 0 for record in await batch.gateway.records()] == [True] * 4


@pytest.mark.parametrize("afterwards", [False, True])
@pytest.mark.long
async def test_writing_the_output_starts_again_and_leaves_one_file(gateway, monkeypatch, afterwards):
    monkeypatch.setattr(finishing, "LINES_AT_ONCE", 2)
    fault = Failing(monkeypatch, finishing, "_end", afterwards=afterwards)
    batch = await submit(gateway, requests(5))
    await eventually(lambda: fault.failures)
    fault.is_on = False
    await batch.has_one_answer_and_one_record_for_each_of(5)
    assert await run_query(File.objects.count) == 2


async def test_a_line_leaves_nothing_in_the_spool(gateway, engine, valve, monkeypatch):
    monkeypatch.setattr("proxy.pipeline.running.NOTE_SECONDS", 0)
    size = gateway.gateway.ledger.spool.current.size
    batch = await submit(gateway, requests(2))
    await eventually(lambda: engine.running == 2)
    await gateway.gateway.unrecorded.note_progress()
    valve.let()
    await batch.ended()
    assert (gateway.gateway.ledger.spool.current.size, gateway.gateway.ledger.spool.reserved) == (size, 0)
