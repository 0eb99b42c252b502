"""Notices an import. It is made by another process, which cannot announce it without Redis."""

from django.db.models import Max

from accounts.changes import EVERYTHING, changed
from accounts.models import AuditEntry
from accounts.models.imports import IMPORT_TARGET
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job

CHECK_SECONDS = 5


class ImportWatch:
    def __init__(self) -> None:
        self._seen = 0
        self.job = Job("notice-imports", self.check, CHECK_SECONDS)

    async def check(self) -> None:
        if (latest := await run_query(_latest_import)) > self._seen:
            self._seen = latest
            changed.send(sender=None, change=EVERYTHING)


def _latest_import() -> int:
    entries = AuditEntry.objects.filter(target=IMPORT_TARGET, action__startswith="import.")
    return int(entries.aggregate(latest=Max("number", default=0))["latest"])
