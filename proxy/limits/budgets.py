"""Keeps the budgets where the inference path can find them without a query."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import Any

from django.utils import timezone

from accounts.changes import EVERYTHING, Change, changed
from accounts.models.names import NO_RENAMES, Names
from budgets.changes import changes_since, latest_change
from budgets.defaults import cover_newcomers
from budgets.ledger import Ledger, Record
from budgets.ledger.scopes import scopes_of, spellings_of
from budgets.models import Budget
from budgets.reports.scope_spend import budgets_after, budgets_on, spend_by_period
from llmflow.core.config import Config
from llmflow.core.db import compaction
from llmflow.core.db.queries import DEADLINE_SECONDS, DatabaseUnavailable, run_query
from llmflow.core.jobs import Job
from proxy.errors import ApiError, unavailable
from proxy.limits.caps import Cap
from proxy.limits.counters import Counters
from proxy.limits.scope_caps import ScopeCaps

# Refresh periods for which the database may be unreadable before the gateway fails closed.
STALE_PERIODS = 3
# Any key may ask for its spend, on the same threads that store records and look up keys.
MAX_SPEND_QUERIES = 64
# The scopes that one query reads. An admin's change waits for one such query at most.
SCOPES_AT_ONCE = 200
# All budgets are read in pages, so that no number of them can outlast a query's deadline.
PAGE_SIZE = 1000


class Budgets:
    def __init__(
        self, config: Config, clock: Callable[[], float], ledger: Ledger, counters: Counters
    ) -> None:
        self._config, self._clock, self._ledger, self._counters = config, clock, ledger, counters
        self._by_scope: dict[str, ScopeCaps] = {}
        self.names = NO_RENAMES
        self.on_rename: Callable[[Names], None] = lambda names: None
        # When the first refresh began that has not succeeded.
        self._unread_since: float | None = None
        # Scopes with a change that has not been read yet, which their requests wait for. None is all scopes.
        self._changed: dict[str | None, asyncio.Event] = {}
        self._reading: dict[str | None, asyncio.Event] = {}
        # The scopes of people who wait for their copy of a team's default, and whether the last lot got none.
        self._newcomers: set[str] = set()
        self._could_not_cover = False
        # Scopes whose spend in the ledger has grown, which the next refresh compares with the counters.
        self._spent_from: set[str] = set()
        # The number of the last audit entry that has been looked at. With None, all budgets are to be read.
        self._seen_change: int | None = None
        self._reader = Job("read-budget-changes", self._read_changes, None)
        self.jobs = (Job("refresh-budgets", self.refresh, config.budget_refresh), self._reader)
        ledger.on_spend.append(self._note_spend)
        self._spend_queries = asyncio.Semaphore(MAX_SPEND_QUERIES)
        self._refreshing = asyncio.Lock()

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        changed.connect(self._on_change)
        await self.refresh()

    def close(self) -> None:
        changed.disconnect(self._on_change)

    def caps(self, scopes: Sequence[str], model: str | None, now: float) -> list[Cap]:
        """The budgets on these scopes that cover the model: with "", every model, and with None, any."""
        model = model and self.names.current("model", model)
        return [
            cap
            for scope in scopes
            if scope in self._by_scope
            for cap in self._by_scope[scope].covering(model, now)
        ]

    def charged_for(self, scopes: Sequence[str], record: Record) -> list[Cap]:
        """The budgets that count its cost: all that cover it, but of grants only those that it names."""
        model, grants = self.names.current("model", record.model), record.grants or {}
        return [
            cap
            for scope in scopes
            if scope in self._by_scope
            for cap in self._by_scope[scope].covering(model, record.finished_at)
            if not cap.budget.is_grant or grants.get(scope) == cap.budget.label
        ]

    def codes_of(self, scopes: Sequence[str], caps: Sequence[Cap]) -> dict[str, str]:
        """The funding codes of the grants among the caps, under these scopes and in their order."""
        codes = {
            spelling: cap.budget.label
            for cap in caps
            if cap.budget.is_grant
            for spelling in spellings_of(cap.budget.scope, self.names)
        }
        return codes and {scope: codes[scope] for scope in scopes if scope in codes}

    def require_own_tags(self, record: Record) -> None:
        """Raises a 403 for a tag whose budgets are another organisation's."""
        for tag in record.tags.split(","):
            owner = (found := self._by_scope.get(f"tag:{tag}")) and found.budgets[0].org
            if owner and owner.name != self.names.current("org", record.org):
                message = f'The tag "{tag}" is another organisation\'s. Take it off the request or the key.'
                raise ApiError(403, "tag_not_allowed", message)

    def read_again(self) -> None:
        self._note_change(None)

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
        # While this process rebuilds its SQLite file, nothing can change a budget or its stored spend.
        unread_for = min(self._clock() - self._unread_since, compaction.rebuilds.seconds_since_last())
        return unread_for >= STALE_PERIODS * self._config.budget_refresh

    @property
    def are_current(self) -> bool:
        return not (self._changed or self._reading or self.are_stale)

    async def require_current(self, scopes: Sequence[str]) -> None:
        """Waits for any change to these scopes' budgets to be read, so that it acts on this request."""
        if self.are_stale or ((self._changed or self._reading) and not await self._await_changes(scopes)):
            raise unavailable("budgets_unavailable", "The gateway cannot read the budgets.")
        for scope in scopes:
            if scope.startswith("user:") and self._lacks_a_default(scope):
                await self._cover(scope)

    def _lacks_a_default(self, scope: str) -> bool:
        if not (defaults := self._by_scope.get(_defaults_for(scope))):
            return False
        return scope not in self._by_scope or not defaults.identities <= self._by_scope[scope].identities

    async def _cover(self, person: str) -> None:
        self._newcomers.add(person)
        self._note_change(person)
        may_go_on = await self._await_changes([person])
        if may_go_on and not self._lacks_a_default(person):
            return
        if self._config.store.fail_closed or not self._could_not_cover:
            reason = "The gateway could not give this person the team's default budget."
            raise unavailable("budgets_unavailable", reason)

    async def _await_changes(self, scopes: Sequence[str]) -> bool:
        """Says whether the request may go on."""
        pending = self._reading | self._changed
        defaults = [_defaults_for(scope) for scope in scopes if scope.startswith("user:")]
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                for read in [pending[scope] for scope in (None, *scopes, *defaults) if scope in pending]:
                    await read.wait()
        except TimeoutError:
            return not self._config.store.fail_closed
        return True

    async def refresh(self) -> None:
        """Reads what has changed or been spent from since the last time. Raises `DatabaseUnavailable`."""
        if self._unread_since is None:
            self._unread_since = self._clock()
        # A replica that died, or lost Redis, may have left costs that only the spool knows.
        await self._ledger.flush()
        async with self._refreshing:
            if self._seen_change is None:
                await self._read_all()
            changes = await run_query(changes_since, self._seen_change or 0)
            if changes.names.renames != self.names.renames:
                await self._read_all()
        due, self._spent_from = self._spent_from | changes.scopes, set()
        try:
            while some := set(islice(due, SCOPES_AT_ONCE)):
                async with self._refreshing:
                    await self._read(some)
                due -= some
        finally:
            self._spent_from |= due
        if self._seen_change is not None:
            self._seen_change, self._unread_since = changes.latest, None

    async def catch_up(self, scopes: Collection[str]) -> None:
        """Brings the counters of these scopes up to the ledger now. Raises `DatabaseUnavailable`."""
        if budgeted := [scope for scope in scopes if scope in self._by_scope]:
            async with self._refreshing:
                await self._read(budgeted)

    async def _read_changes(self) -> None:
        """Raises `DatabaseUnavailable`. A change that then goes unread is left to the next refresh."""
        async with self._refreshing:
            self._reading, self._changed = self._changed, {}
            scopes = {scope for scope in self._reading if scope}
            newcomers, self._newcomers = self._newcomers, set()
            try:
                if newcomers:
                    self._could_not_cover = True
                    await run_query(cover_newcomers, newcomers)
                if None in self._reading or len(scopes) > SCOPES_AT_ONCE:
                    await self._read_all()
                elif scopes:
                    await self._read(scopes)
                self._could_not_cover = False
            finally:
                for read in self._reading.values():
                    read.set()
                self._reading = {}

    async def _read_all(self) -> None:
        self._seen_change = None
        (latest, budgets, names), unstored = await self._ledger.snapshot(_all_budgets)
        if names.renames != self.names.renames:
            self.names = names
            self.on_rename(names)
        self._by_scope, self._seen_change = {}, latest
        self._spent_from.clear()
        await self._adopt(budgets, unstored)

    async def _read(self, scopes: Collection[str]) -> None:
        spellings = {spelling for scope in scopes for spelling in spellings_of(scope, self.names)}
        (budgets, names), unstored = await self._ledger.snapshot(lambda: run_query(_some_budgets, spellings))
        if names.renames != self.names.renames:
            await self._read_all()
            return
        # A default's copies are read with it.
        if any(scope.startswith("members:") for scope in scopes):
            people = [scope for scope in self._by_scope if scope.startswith("user:")]
            spellings = spellings | {scope for scope in people if _defaults_for(scope) in spellings}
        for spelling in spellings:
            self._by_scope.pop(spelling, None)
        await self._adopt(budgets, unstored)

    async def _adopt(self, budgets: list[Budget], unstored: list[Record]) -> None:
        for budget in budgets:
            budget.model = self.names.current("model", budget.model)
            # A request that began before a rename is settled under the name that it began with.
            for scope in spellings_of(budget.scope, self.names):
                self._by_scope.setdefault(scope, ScopeCaps()).add(budget)
        extra: Counter[tuple[Any, ...]] = Counter()
        for record in unstored:
            for cap in self.charged_for(scopes_of(record), record):
                extra[cap.budget.id, cap.window] += record.cost
        now = budgets[0].as_of.timestamp() if budgets else 0
        caps = [Cap.of(budget, now) for budget in budgets]
        await self._counters.catch_up(
            [(cap, cap.budget.spent - cap.adjusted + extra[cap.budget.id, cap.window]) for cap in caps]
        )

    def _note_spend(self, scopes: set[str]) -> None:
        self._spent_from.update(scope for scope in scopes if scope in self._by_scope)

    def _on_change(self, change: Change, **signal: Any) -> None:
        if change.kind == "budget" or change == EVERYTHING:
            # Queued ahead of the admin's response, so that their next request already sees the change.
            self._loop.call_soon_threadsafe(self._note_change, change.name)

    def _note_change(self, scope: str | None) -> None:
        self._changed.setdefault(scope, asyncio.Event())
        self._reader.wake()


def _defaults_for(person: str) -> str:
    """The scope of the defaults of the team in a person's scope."""
    return f"members:{person.removeprefix('user:').partition('/')[0]}"


async def _all_budgets() -> tuple[int, list[Budget], Names]:
    """In this order, no change falls between them, and the names know every name that the budgets use."""
    latest, now = await run_query(latest_change), timezone.now()
    budgets = page = await run_query(budgets_after, 0, PAGE_SIZE, now)
    while len(page) >= PAGE_SIZE:
        page = await run_query(budgets_after, page[-1].pk, PAGE_SIZE, now)
        budgets += page
    return latest, budgets, await run_query(Names.load)


def _some_budgets(scopes: Collection[str]) -> tuple[list[Budget], Names]:
    return budgets_on(scopes), Names.load()
