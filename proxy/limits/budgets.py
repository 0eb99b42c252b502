"""Keeps the budgets where the inference path can find them without a query."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from accounts.changes import EVERYTHING, Change, changed
from accounts.models.names import NO_RENAMES, Names
from budgets.ledger import Ledger, Record
from budgets.ledger.scopes import scopes_of, spellings_of
from budgets.models import Budget
from budgets.reports.scope_spend import all_budgets_with_spend, spend_by_period
from llmflow.core.config import Config
from llmflow.core.db.queries import DEADLINE_SECONDS, DatabaseUnavailable, run_query
from llmflow.core.jobs import Job
from proxy.errors import unavailable
from proxy.limits.caps import Cap
from proxy.limits.counters import Counters

# Refresh periods for which the database may be unreadable before the gateway fails closed.
STALE_PERIODS = 3
# Any key may ask for its spend, on the same threads that store records and look up keys.
MAX_SPEND_QUERIES = 64


class _Scope:
    """One scope's budgets. Their caps are worked out anew only when a period or an increase has ended."""

    def __init__(self) -> None:
        self.budgets: list[Budget] = []
        self._caps: list[Cap] = []
        self._since = self._until = 0.0

    def at(self, moment: float) -> list[Cap]:
        if not self._since <= moment < self._until:
            self._caps = [Cap.of(budget, moment) for budget in self.budgets]
            expiries = [end.timestamp() for budget in self.budgets if (end := budget.increase_expires_at)]
            ends = [*(cap.window.end for cap in self._caps), *(end for end in expiries if end > moment)]
            self._since, self._until = moment, min(ends)
        return self._caps


class Budgets:
    def __init__(
        self, config: Config, clock: Callable[[], float], ledger: Ledger, counters: Counters
    ) -> None:
        self._config, self._clock, self._ledger, self._counters = config, clock, ledger, counters
        self._by_scope: dict[str, _Scope] = {}
        self.names = NO_RENAMES
        self.on_rename: Callable[[Names], None] = lambda names: None
        # When the first refresh began that has not succeeded.
        self._unread_since: float | None = None
        # Scopes with a change that has not been read yet, which their requests wait for. None is all scopes.
        self._changed: dict[str | None, asyncio.Event] = {}
        self._reading: dict[str | None, asyncio.Event] = {}
        self.job = Job("refresh-budgets", self.refresh, config.budget_refresh)
        self._spend_queries = asyncio.Semaphore(MAX_SPEND_QUERIES)
        self._refreshing = asyncio.Lock()

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        changed.connect(self._on_change)
        await self.refresh()

    def close(self) -> None:
        changed.disconnect(self._on_change)

    def caps(self, scopes: Sequence[str], model: str | None, now: float) -> list[Cap]:
        """The budgets on these scopes that cover the model or, with None, any model."""
        model = model and self.names.current("model", model)
        return [
            cap
            for scope in scopes
            if scope in self._by_scope
            for cap in self._by_scope[scope].at(now)
            if model is None or cap.budget.model in ("", model)
        ]

    async def spend_of(self, scope: str, now: float) -> dict[str, int]:
        if self._spend_queries.locked():
            raise unavailable("overloaded", "Too many clients are asking for their spend.")
        try:
            async with self._spend_queries:
                return await run_query(spend_by_period, scope, now)
        except DatabaseUnavailable:
            raise unavailable("database_unavailable", "The gateway cannot read this key's spend.") from None

    @property
    def are_stale(self) -> bool:
        if self._unread_since is None or not self._config.store.fail_closed:
            return False
        return self._clock() - self._unread_since >= STALE_PERIODS * self._config.budget_refresh

    async def require_current(self, scopes: Sequence[str]) -> None:
        """Waits for any change to these scopes' budgets to be read, so that it acts on this request."""
        if self.are_stale or ((self._changed or self._reading) and not await self._await_changes(scopes)):
            raise unavailable("budgets_unavailable", "The gateway cannot read the budgets.")

    async def _await_changes(self, scopes: Sequence[str]) -> bool:
        """Says whether the request may go on."""
        pending = self._reading | self._changed
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                for read in [pending[scope] for scope in (None, *scopes) if scope in pending]:
                    await read.wait()
        except TimeoutError:
            return not self._config.store.fail_closed
        return True

    async def refresh(self) -> None:
        """Raises `DatabaseUnavailable`. A change that then goes unread is left to the next refresh."""
        async with self._refreshing:
            self._reading, self._changed = self._changed, {}
            if self._unread_since is None:
                self._unread_since = self._clock()
            try:
                await self._adopt(*await self._ledger.snapshot(_budgets_and_names))
                self._unread_since = None
            finally:
                for read in self._reading.values():
                    read.set()
                self._reading = {}

    async def _adopt(self, stored: tuple[list[Budget], Names], unstored: list[Record]) -> None:
        budgets, names = stored
        if names.renames != self.names.renames:
            self.names = names
            self.on_rename(names)
        self._by_scope = {}
        for budget in budgets:
            budget.model = names.current("model", budget.model)
            # A request that began before a rename is settled under the name that it began with.
            for scope in spellings_of(budget.scope, names):
                self._by_scope.setdefault(scope, _Scope()).budgets.append(budget)
        extra: Counter[tuple[Any, ...]] = Counter()
        for record in unstored:
            for cap in self.caps(scopes_of(record), record.model, record.finished_at):
                extra[cap.budget.id, cap.window] += record.cost
        now = budgets[0].as_of.timestamp() if budgets else 0
        caps = [Cap.of(budget, now) for budget in budgets]
        await self._counters.catch_up(
            [(cap, cap.budget.spent + extra[cap.budget.id, cap.window]) for cap in caps]
        )

    def _on_change(self, change: Change, **signal: Any) -> None:
        if change.kind == "budget" or change == EVERYTHING:
            # Queued ahead of the admin's response, so that their next request already sees the change.
            self._loop.call_soon_threadsafe(self._note_change, change.name)

    def _note_change(self, scope: str | None) -> None:
        self._changed.setdefault(scope, asyncio.Event())
        self.job.wake()


def _budgets_and_names() -> tuple[list[Budget], Names]:
    """The names are read last, so that they know every name that the budgets use."""
    return all_budgets_with_spend(), Names.load()
