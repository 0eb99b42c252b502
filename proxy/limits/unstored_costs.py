"""Counts the costs of records that pass no spool, and so may never be stored.

Such a cost is spend at once, like any other, since the ledger lacks what other replicas have yet to store
and so cannot bring it later. But a line whose result is lost runs again, and must not count twice. So the
cost is provisional until it is stored, and is taken back if its process dies before that.
"""

from collections.abc import Iterable

from budgets.ledger import Record
from budgets.ledger.scopes import scopes_of
from proxy.limits.budgets import Budgets
from proxy.limits.counters import Counters


class UnstoredCosts:
    def __init__(self, budgets: Budgets, counters: Counters) -> None:
        self._budgets, self._counters = budgets, counters
        self._ids: set[str] = set()

    def count(self, record: Record) -> None:
        """Call it before the request gives back its hold."""
        if record.cost and (caps := self._budgets.charged_for(scopes_of(record), record)):
            self._counters.spend_provisionally(record.id, caps, record.cost)
            self._ids.add(record.id)

    async def counted(self) -> None:
        """Comes before storing, or another replica could catch up with a cost that is then counted again."""
        if self._ids:
            await self._counters.settled()

    def confirm(self, stored: Iterable[Record]) -> None:
        for request_id in self._ids.intersection(record.id for record in stored):
            self._ids.remove(request_id)
            self._counters.end_provisional(request_id, is_stored=True)

    def take_back(self) -> None:
        """For all that have not been confirmed."""
        while self._ids:
            self._counters.end_provisional(self._ids.pop(), is_stored=False)
