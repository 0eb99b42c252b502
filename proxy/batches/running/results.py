"""Stores lines' results with their records, in one transaction, so that each line has one of each."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from django.db import transaction
from django.db.models import F

from budgets.ledger import Record
from budgets.ledger.scopes import scopes_of
from budgets.ledger.store import ROWS_PER_STATEMENT, store
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from proxy.batches.models import Batch, LineResult
from proxy.batches.running import leases
from proxy.limits.unstored_costs import UnstoredCosts
from proxy.pipeline.parts import Parts

# What one transaction takes, and so how long it keeps other writers waiting.
LINES_AT_ONCE, BYTES_AT_ONCE = 250, 1 << 20
# No line starts while so many transactions' worth waits.
MOST_WAITING = 4


class Result(NamedTuple):
    number: int
    # Its line of the output or error file.
    text: bytes
    record: Record
    has_failed: bool
    reasoning_tokens: int = 0


class Results:
    """Those of one batch that are on their way to the database."""

    def __init__(self, batch: Batch, parts: Parts) -> None:
        self._batch, self._ledger, self._budgets = batch, parts.ledger, parts.budgets
        self.costs = UnstoredCosts(parts.budgets, parts.counters)
        self._unstored: deque[Result] = deque()
        self._size = 0
        # Those that are stored, and that the counters have not been compared with since.
        self._uncounted: list[Record] = []
        self._storing = asyncio.Lock()
        self.cannot_store = False

    def add(self, result: Result) -> None:
        self._unstored.append(result)
        self._size += len(result.text)

    @property
    def transactions_waiting(self) -> float:
        return max((len(self._unstored) + len(self._uncounted)) / LINES_AT_ONCE, self._size / BYTES_AT_ONCE)

    @property
    def are_backed_up(self) -> bool:
        return self.cannot_store or self.transactions_waiting >= MOST_WAITING

    async def store_some(self) -> list[Result]:
        """Returns those that it stored. Raises `Deposed`, or `DatabaseUnavailable`, which loses nothing."""
        async with self._storing:
            try:
                if some := self._next():
                    await self.costs.counted()
                    await run_query(_store, self._batch, some)
                    self._note_stored(some)
                await self._count_costs()
            except DatabaseUnavailable:
                self.cannot_store = True
                raise
            self.cannot_store = False
            return some

    async def discard(self) -> None:
        """Whoever goes on with the batch runs these lines again."""
        async with self._storing:
            # A transaction that seemed to fail may have committed.
            self._uncounted += [result.record for result in self._unstored]
            self._unstored, self._size = deque(), 0
            with contextlib.suppress(DatabaseUnavailable):
                await self._count_costs()
            self.costs.take_back()

    def _next(self) -> list[Result]:
        some, size = [], 0
        for result in islice(self._unstored, LINES_AT_ONCE):
            some.append(result)
            if (size := size + len(result.text)) >= BYTES_AT_ONCE:
                break
        return some

    def _note_stored(self, some: list[Result]) -> None:
        for _ in some:
            self._size -= len(self._unstored.popleft().text)
        records = [result.record for result in some]
        self.costs.confirm(records)
        self._uncounted += records
        self._ledger.note_stored(len(records), _scopes_of(records))

    async def _count_costs(self) -> None:
        """For a cost that Redis has missed, and a budget that was set while the line's result waited."""
        await self._budgets.catch_up(_scopes_of(self._uncounted))
        self._uncounted = []


def _scopes_of(records: Sequence[Record]) -> set[str]:
    return {scope for record in records if record.cost for scope in scopes_of(record)}


def numbers_done(batch: Batch) -> set[int]:
    return set(batch.results.values_list("number", flat=True))


def _store(batch: Batch, results: list[Result]) -> None:
    rows = {
        result.number: LineResult(
            batch=batch,
            number=result.number,
            has_failed=result.has_failed,
            size=len(result.text),
            sealed=batch.seal(result.text, f"line {result.number}"),
        )
        for result in results
    }
    with transaction.atomic():
        leases.lock(batch)
        # An earlier try may have committed after its deadline.
        known = set(batch.results.filter(number__in=rows).values_list("number", flat=True))
        new = [result for result in results if result.number not in known]
        LineResult.objects.bulk_create([rows[result.number] for result in new], ROWS_PER_STATEMENT)
        store(result.record for result in new)
        leases.fenced(batch).update(**{name: F(name) + amount for name, amount in _sums(new).items()})


def _sums(results: list[Result]) -> dict[str, int]:
    records = [result.record for result in results]
    return {
        "completed": sum(not result.has_failed for result in results),
        "failed": sum(result.has_failed for result in results),
        "result_bytes": sum(len(result.text) for result in results),
        "reasoning_tokens": sum(result.reasoning_tokens for result in results),
        "input_tokens": sum(record.prompt_tokens or 0 for record in records),
        "cached_tokens": sum(record.cached_tokens or 0 for record in records),
        "output_tokens": sum(record.completion_tokens or 0 for record in records),
        "cost": sum(record.cost for record in records),
    }
