"""Looks for alerts in the budgets that may have crossed a limit since the last look."""

import time
from collections.abc import Sequence
from datetime import datetime

from budgets.alerts import outbox
from budgets.changes import changes_since, latest_change
from budgets.ledger.scopes import spellings_of
from budgets.models import Budget
from budgets.periods import HOUR, as_datetime, local_window
from budgets.reports.scope_spend import budgets_after, with_spend
from llmflow.core.db.queries import run_query

# All budgets are read this often, for spend that another process stored and did not live to look at,
# and for grants whose end has come near.
FULL_LOOK_SECONDS = HOUR
# How long the last records of a day may take to be stored, and a look to be held up by a channel.
LATE_SECONDS = 60
BUDGETS_AT_ONCE = 500
# Past this many scopes, the next look reads all budgets instead.
MAX_SCOPES = 50_000


class Watch:
    def __init__(self) -> None:
        self._spent_from: set[str] = set()
        # The channels for which all budgets have been read. With none, the next look reads them all.
        self._channels: Sequence[str] = ()
        self._looked_at = self._fully_looked_at = 0.0
        # The number of the last audit entry that has been looked at.
        self._seen_change = 0

    def note_spend(self, scopes: set[str]) -> None:
        """Takes the scopes of costs that this process has just stored."""
        self._spent_from |= scopes
        if len(self._spent_from) > MAX_SCOPES:
            self._spent_from, self._channels = set(), ()

    async def look(self, channels: Sequence[str], interval: float) -> None:
        """Raises `DatabaseUnavailable`. The next look then reads all budgets."""
        now, known = time.time(), self._channels
        spent_from, self._spent_from, self._channels = self._spent_from, set(), channels
        if not channels:
            return
        # Every period ends at midnight, and a limit may have been crossed just before it.
        midnight = local_window("day", now).start
        is_new_day = 0 < self._looked_at < midnight
        moments = [as_datetime(now)]
        if is_new_day or now - midnight < interval + LATE_SECONDS:
            moments.insert(0, as_datetime(midnight - 0.001))
        try:
            if known != channels or is_new_day or not 0 <= now - self._fully_looked_at < FULL_LOOK_SECONDS:
                await self._look_at_all(channels, moments)
                self._fully_looked_at = now
            else:
                await self._look_at_changed(spent_from, channels, moments)
        except BaseException:
            self._channels = ()
            raise
        self._looked_at = now

    async def _look_at_all(self, channels: Sequence[str], moments: list[datetime]) -> None:
        await run_query(outbox.forget_old)
        self._seen_change = await run_query(latest_change)
        for moment in moments:
            last_id = 0
            while page := await run_query(budgets_after, last_id, BUDGETS_AT_ONCE, moment):
                await run_query(outbox.raise_alerts, page, channels)
                last_id = page[-1].pk

    async def _look_at_changed(
        self, spent_from: set[str], channels: Sequence[str], moments: list[datetime]
    ) -> None:
        changes = await run_query(changes_since, self._seen_change)
        lowered = await run_query(_lost_their_increase, as_datetime(self._looked_at), moments[-1])
        # A cost is stored under the name that its request began with.
        scopes = [
            *{spelling for scope in spent_from for spelling in spellings_of(scope, changes.names)}
            | changes.scopes
            | lowered
        ]
        for first in range(0, len(scopes), BUDGETS_AT_ONCE):
            for moment in moments:
                await run_query(_look_at, scopes[first : first + BUDGETS_AT_ONCE], channels, moment)
        self._seen_change = changes.latest


def _lost_their_increase(since: datetime, until: datetime) -> set[str]:
    return set(
        Budget.objects.filter(increase_expires_at__range=(since, until)).values_list("scope", flat=True)
    )


def _look_at(scopes: list[str], channels: Sequence[str], moment: datetime) -> None:
    outbox.raise_alerts(with_spend(Budget.objects.filter(scope__in=scopes), moment), channels)
