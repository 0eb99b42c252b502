"""Counts a flood of requests that reached no engine in bulk, so that it costs the spool a few lines."""

from dataclasses import replace
from operator import attrgetter
from typing import Any

from budgets.ledger.record import Record
from budgets.periods import HOUR
from llmflow.core.allowances import Allowances

# How many requests with one error code get records of their own, for each person or key without an owner.
SINGLE_RECORDS, SINGLE_RECORDS_PER_SECOND = 100, 1
# Past this many tallies, a new one leaves out the model and the tags, which a client can vary.
MAX_TALLIES = 10_000

_kind_of = attrgetter(
    "org", "team", "project", "key", "user_id", "model", "pool", "tags", "outcome", "status", "error_code"
)


class Floods:
    def __init__(self) -> None:
        self._singles = Allowances(SINGLE_RECORDS, SINGLE_RECORDS_PER_SECOND)
        self.tallies: dict[tuple[Any, ...], Record] = {}

    def is_ordinary(self, record: Record) -> bool:
        """Whether the request is to have a record of its own."""
        holder = (record.team, record.user_id or record.key, record.error_code)
        if is_ordinary := self._singles.left(holder, record.finished_at) >= 1:
            self._singles.spend(holder, 1, record.finished_at)
        return is_ordinary

    def tally(self, record: Record) -> None:
        """The first request's record stands for all that are like it, within an hour of the rollups."""
        if not record.pool:
            record = replace(record, model="")
        if len(self.tallies) >= MAX_TALLIES:
            record = replace(record, model="", pool="", tags="")
        kind = (record.finished_at // HOUR, record.day, _kind_of(record))
        if first := self.tallies.get(kind):
            first.count += 1
        else:
            self.tallies[kind] = record
