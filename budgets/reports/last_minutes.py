"""The sums of the requests that ended in the last minutes, which is less than any rollup covers."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from django.db.models import Q, Sum
from django.utils import timezone

from budgets.models import Outcome, UsageRecord

MINUTES = 5
# Live pages ask every second, so a reading is kept for a time that grows with the records that it summed.
KEEP_SECONDS_EACH = 100e-6
MAX_KEEP_SECONDS = 10


class RecentUsage(NamedTuple):
    """Under the names that the records were written with."""

    org: str
    team: str
    key: str
    user_id: int
    model: str
    upstream: str
    requests: int
    tokens: int
    cost: int
    # These two are of whole answers only, since an engine reports its cache hits at the end.
    prompt_tokens: int
    cached_tokens: int


class LastMinutes:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._rows: list[RecentUsage] = []
        self._kept_until = 0.0

    def read(self) -> list[RecentUsage]:
        """Everyone's usage, so show a reader only their part. Refused requests are left out."""
        with self._lock:
            if self._clock() >= self._kept_until:
                self._rows = _sums()
                records = sum(row.requests for row in self._rows)
                self._kept_until = self._clock() + min(MAX_KEEP_SECONDS, records * KEEP_SECONDS_EACH)
            return self._rows


def _sums() -> list[RecentUsage]:
    records = UsageRecord.objects.filter(finished_at__gte=timezone.now() - timedelta(minutes=MINUTES))
    groups = records.exclude(outcome=Outcome.REFUSED).values_list(*RecentUsage._fields[:6])
    whole = Q(outcome=Outcome.COMPLETED)
    sums = groups.annotate(
        all_requests=Sum("count"),
        all_tokens=Sum("prompt_tokens", default=0) + Sum("completion_tokens", default=0),
        all_cost=Sum("cost"),
        whole_prompts=Sum("prompt_tokens", filter=whole, default=0),
        whole_cached=Sum("cached_tokens", filter=whole, default=0),
    )
    return [RecentUsage(*row) for row in sums]


last_minutes = LastMinutes()
