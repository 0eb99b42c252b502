"""The jobs that finish an erasure, in each replica's spool, in Redis and in the database's files."""

import asyncio
import os
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path

from django.db.models import Max
from django.utils import timezone

from accounts.models import Erasure
from budgets.ledger import erased
from budgets.ledger.spool import SEGMENT_SECONDS, Spool
from llmflow.core.db import compaction
from llmflow.core.db.queries import DEADLINE_SECONDS, run_query
from llmflow.core.jobs import Job

INTERVAL_SECONDS = 5
# After a failure, such as a disk with no room for a second copy of the database.
RETRY_SECONDS = 600
FINISH_SECONDS = 3600
# A replica that began to store a batch before the erasure has ended by then. It also lets a script erase
# a whole class before the database is rebuilt, once.
SETTLE = timedelta(seconds=DEADLINE_SECONDS)

_PERSON = re.compile(rb'"user_id":(\d{1,18})\b')
_TELLING = re.compile(rb'(?<=jwt-)[0-9a-f]{32}|(?<="error_message":")(?:[^"\\\0\n]|\\.)+')


class AfterErasure:
    def __init__(self, spool: Spool, clear_redis: Callable[[], None] | None) -> None:
        self._spool, self._clear_redis = spool, clear_redis
        self._damaged_files_read: dict[Path, datetime] = {}
        self._has_failed = False

    def jobs(self) -> list[Job]:
        return [
            Job("erase-from-spool", self.clear_spool, INTERVAL_SECONDS),
            Job("finish-erasures", self._finish, self._pause, on_one_replica=True),
        ]

    async def clear_spool(self) -> None:
        """What has been stored stays in the current file until that is replaced, so this hastens that."""
        if not (latest := await run_query(_latest_erasure)):
            return
        segment = self._spool.current
        is_recent = timezone.now() - latest < timedelta(seconds=2 * SEGMENT_SECONDS)
        if is_recent and segment.size:
            gone = await run_query(_erased_in, segment.read(0, segment.size))
            if gone:
                segment.opened_at -= SEGMENT_SECONDS
        for path in await asyncio.to_thread(list, segment.path.parent.glob("*.damaged")):
            if self._damaged_files_read.get(path) != latest:
                await run_query(_blank_damaged_file, path)
                self._damaged_files_read[path] = latest

    async def _finish(self) -> None:
        if due := await run_query(unfinished, timezone.now()):
            self._has_failed = True
            if self._clear_redis:
                await run_query(self._clear_redis, deadline=FINISH_SECONDS)
            await run_query(finish, due, deadline=FINISH_SECONDS)
            self._has_failed = False

    def _pause(self) -> float:
        return RETRY_SECONDS if self._has_failed else INTERVAL_SECONDS


def unfinished(now: datetime) -> list[int]:
    """The people whose erasure is to be finished now."""
    waiting = dict(Erasure.objects.filter(finished_at=None).values_list("user", "at"))
    return list(waiting) if all(at <= now - SETTLE for at in waiting.values()) else []


def finish(user_ids: list[int]) -> None:
    for user_id in user_ids:
        erased.rewrite_stored(user_id)
    compaction.drop_deleted_text()
    Erasure.objects.filter(user__in=user_ids).update(finished_at=timezone.now())


def _latest_erasure() -> datetime | None:
    latest: datetime | None = Erasure.objects.aggregate(latest=Max("at"))["latest"]
    return latest


def _erased_in(data: bytes) -> set[int]:
    return erased.erased_among(map(int, set(_PERSON.findall(data))))


def _blank_damaged_file(path: Path) -> None:
    """The operator may still mend and replay it, so every amount and offset stays as it is."""
    with path.open("r+b") as file:
        if gone := _erased_in(data := file.read()):
            file.seek(0)
            for line in data.splitlines(keepends=True):
                is_theirs = not gone.isdisjoint(map(int, _PERSON.findall(line)))
                file.write(_TELLING.sub(lambda found: b"0" * len(found[0]), line) if is_theirs else line)
            file.flush()
            os.fsync(file.fileno())
