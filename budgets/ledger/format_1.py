"""Finds how far a spool file of format 1 was stored. Its writer kept no position in the database."""

import logging
from datetime import datetime
from operator import sub

from django.db.models import F, Sum

from budgets.ledger.lines import Place, read_lines
from budgets.ledger.retention import horizon
from budgets.models import Rollup, Span, UsageRecord
from budgets.periods import HOUR, as_datetime

logger = logging.getLogger(__name__)

IDS_PER_QUERY = 500


def stored_before_positions(data: bytes, name: str) -> int:
    """The offset after the longest start of the file that the database can have counted.

    Lines were stored in order. One whose record may have been deleted since is taken as stored as long as
    the rollups of its key and hour have room for it. So none is ever counted twice.
    """
    lines = list(read_lines(data, Place()))
    ids = [record.id for line in lines for record in line.records]
    known: set[str] = set()
    for first in range(0, len(ids), IDS_PER_QUERY):
        some = UsageRecord.objects.filter(pk__in=ids[first : first + IDS_PER_QUERY])
        known.update(some.values_list("pk", flat=True))
    # Read second, so that it covers whatever was deleted before the IDs were looked up.
    kept_from = horizon()
    room: dict[tuple[str, datetime], tuple[int, ...]] = {}
    offset = deleted = 0
    for record, end in [(record, line.end) for line in lines for record in line.records]:
        group = (record.key, as_datetime(record.finished_at // HOUR * HOUR))
        if kept_from and group[1] < kept_from:
            amounts = (1, record.cost, record.prompt_tokens or 0, record.completion_tokens or 0)
            room[group] = tuple(map(sub, room.get(group) or _counted(*group), amounts))
            if min(room[group]) < 0:
                break
            deleted += record.id not in known
        elif record.id not in known:
            break
        offset = end.offset
    if deleted:
        logger.info("%s: %d records are past the retention, and in the rollups already", name, deleted)
    return offset


def _counted(key: str, hour: datetime) -> tuple[int, ...]:
    sums = (F("requests") + F("refused_requests"), "cost", "prompt_tokens", "completion_tokens")
    rollups = Rollup.objects.filter(span=Span.HOUR, start=hour, key=key)
    return tuple(rollups.aggregate(**{f"sum{n}": Sum(of, default=0) for n, of in enumerate(sums)}).values())
