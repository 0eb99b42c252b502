"""When each key was last used, written in batches so that no request waits for the database."""

from collections.abc import Iterable

from django.db import transaction
from django.utils import timezone

from accounts.models import Key
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from llmflow.core.jobs import Job

# Also how late a key's `last_used_at` can be.
FLUSH_SECONDS = 5
BATCH = 500


class LastUse:
    def __init__(self) -> None:
        # Only valid keys are noted, so their number bounds this.
        self._used: set[str] = set()
        self.job = Job("note-key-use", self.flush, FLUSH_SECONDS, at_stop=True)

    def note(self, key_id: str) -> None:
        self._used.add(key_id)

    async def flush(self) -> None:
        used, self._used = self._used, set()
        if not used:
            return
        try:
            await run_query(_stamp, used, deadline=FLUSH_SECONDS)
        except DatabaseUnavailable:
            self._used |= used
            raise


def _stamp(key_ids: Iterable[str]) -> None:
    ordered, now = list(key_ids), timezone.now()
    for start in range(0, len(ordered), BATCH):
        with transaction.atomic():
            batch = Key.objects.filter(pk__in=ordered[start : start + BATCH])
            # A row that an admin is changing is passed over: waiting for it could deadlock with them.
            free = batch.select_for_update(skip_locked=True, no_key=True).values_list("pk", flat=True)
            Key.objects.filter(pk__in=list(free)).update(last_used_at=now)
