"""Adds the pools' slot-seconds to the database every few seconds, which is all that a kill can lose."""

import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from operator import add

from budgets.ledger.positions import advancing
from budgets.ledger.store import add_to
from budgets.periods import HOUR, local_day
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job
from proxy.models import SLOT_SECONDS, ShareHour

INTERVAL_SECONDS = 5
# What is kept for a database that is down. Beyond it, the oldest hours are dropped.
MAX_UNSTORED_ROWS = 10_000

# Hour, local day, pool and organisation -> slot-seconds, in the order of SLOT_SECONDS.
Rows = dict[tuple[float, str, str, str], Sequence[float]]


class ShareHistory:
    def __init__(self, collect: Callable[[], Iterable[tuple[str, str, Sequence[float]]]]) -> None:
        """`collect` gives each pool's and organisation's slot-seconds since it was last called."""
        self._collect = collect
        self._since = time.time()
        self._unstored: Rows = {}
        # Numbered, and tried again unchanged, since a write that seemed to fail may have succeeded.
        self._batch: Rows = {}
        self._source, self._number = f"shares of {uuid.uuid4().hex}", 0
        # At whole multiples, so that no interval spans two hours or days.
        self.job = Job(
            "store-shares",
            self.flush,
            lambda: INTERVAL_SECONDS - time.time() % INTERVAL_SECONDS,
            at_stop=True,
        )

    async def flush(self) -> None:
        now = time.time()
        middle, self._since = (self._since + now) / 2, now
        when = (middle // HOUR * HOUR, local_day(middle).isoformat())
        self._keep({(*when, pool, org): seconds for pool, org, seconds in self._collect() if any(seconds)})
        while self._batch or self._unstored:
            if not self._batch:
                self._batch, self._unstored, self._number = self._unstored, {}, self._number + 1
            await run_query(_store, self._batch, self._source, self._number)
            self._batch = {}

    def _keep(self, rows: Rows) -> None:
        for key, seconds in rows.items():
            self._unstored[key] = tuple(map(add, self._unstored.get(key, (0,) * len(seconds)), seconds))
        for key in sorted(self._unstored)[:-MAX_UNSTORED_ROWS]:
            del self._unstored[key]


def _store(rows: Rows, source: str, number: int) -> None:
    with advancing(source) as stored:
        if number > stored.position:
            add_to(ShareHour, ("start", "day", "pool", "org"), SLOT_SECONDS, rows)
            stored.position = number
