"""Adds the pools' slot-seconds to the database once a minute, so a killed process loses a minute at most."""

import time
from collections.abc import Callable, Iterable, Sequence
from operator import add

from django.db import transaction

from budgets.ledger.store import add_to
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from llmflow.core.jobs import Job
from proxy.models import SLOT_SECONDS, ShareHour

INTERVAL_SECONDS = 60
# What is kept for a database that is down. Beyond it, the oldest hours are dropped.
MAX_UNSTORED_ROWS = 10_000

# Hour, pool and organisation -> slot-seconds, in the order of SLOT_SECONDS.
Rows = dict[tuple[float, str, str], Sequence[float]]


class ShareHistory:
    def __init__(self, collect: Callable[[], Iterable[tuple[str, str, Sequence[float]]]]) -> None:
        """`collect` gives each pool's and organisation's slot-seconds since it was last called."""
        self._collect = collect
        self._since = time.time()
        self._unstored: Rows = {}
        # On the minute, so that no interval spans two hours.
        self.job = Job(
            "store-shares",
            self.flush,
            lambda: INTERVAL_SECONDS - time.time() % INTERVAL_SECONDS,
            at_stop=True,
        )

    async def flush(self) -> None:
        now = time.time()
        hour, self._since = (self._since + now) / 2 // 3600 * 3600, now
        self._keep({(hour, pool, org): seconds for pool, org, seconds in self._collect() if any(seconds)})
        rows, self._unstored = self._unstored, {}
        try:
            if rows:
                await run_query(_store, rows)
        except DatabaseUnavailable as error:
            # A write that only timed out may yet succeed, and must not be added twice.
            if error.__cause__:
                self._keep(rows)
            raise

    def _keep(self, rows: Rows) -> None:
        for key, seconds in rows.items():
            self._unstored[key] = tuple(map(add, self._unstored.get(key, (0,) * len(seconds)), seconds))
        for key in sorted(self._unstored)[:-MAX_UNSTORED_ROWS]:
            del self._unstored[key]


@transaction.atomic
def _store(rows: Rows) -> None:
    add_to(ShareHour, ("start", "pool", "org"), SLOT_SECONDS, rows)
