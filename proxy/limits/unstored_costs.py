"""Counts the costs of records that pass no spool, and so may never be stored.

Spend that Redis has counted outlasts a crash, and a line that is run again would be counted twice. So such
a cost is only held, which ends with its process, and becomes spend by way of the ledger.
"""

from collections.abc import Iterable

from budgets.ledger import Record
from budgets.ledger.scopes import scopes_of
from proxy.limits.budgets import Budgets
from proxy.limits.counters import Admission, Counters, Hold


class UnstoredCosts:
    def __init__(self, budgets: Budgets, counters: Counters) -> None:
        self._budgets, self._counters = budgets, counters

    def hold(self, record: Record) -> None:
        """Call it before the request gives back its own hold."""
        if record.cost and (caps := self._budgets.charged_for(scopes_of(record), record)):
            self._counters.put_hold(Hold(_holder_for(record), caps, record.cost))

    async def release(self, records: Iterable[Record]) -> None:
        """For those that the counters have caught up with, and those that will never be stored."""
        for holder in map(_holder_for, records):
            if self._counters.held_on(holder.id):
                await self._counters.settle(holder, 0, (), 0)


def _holder_for(record: Record) -> Admission:
    return Admission(f"{record.id}/cost", ())
