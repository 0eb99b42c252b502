"""Takes what could name an erased person out of the ledger, and changes no total.

A record knows its person only by number. Three of its other values can give them away: the ID of a
synthetic key, which is a hash of their subject; an error message, which may name their budget; and the
name of a model that does not exist, which is whatever they typed.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from django.db import IntegrityError, transaction
from django.db.models import Case, F, Q, QuerySet, Value, When

from accounts.models import Erasure
from accounts.models.keys import SYNTHETIC_PREFIX
from budgets.ledger.record import Record
from budgets.models import Adjustment, Rollup, ScopeSpend, UsageRecord
from budgets.models.usage import ALL_SUMS

SYNTHETIC_ID = re.compile(SYNTHETIC_PREFIX + "[0-9a-f]{32}")
RECORDS_PER_BATCH = 900


def erased_key_id(user_id: int) -> str:
    """It stands for all of the person's synthetic keys."""
    return f"{SYNTHETIC_PREFIX}erased-{user_id}"


def erased_among(user_ids: Iterable[int]) -> set[int]:
    return set(Erasure.objects.filter(user__in=set(user_ids) - {0}).values_list("user", flat=True))


def without_erased_people(records: list[Record]) -> list[Record]:
    """For records that were in a spool, or whose request was running, when their person was erased."""
    telling = (
        each
        for each in records
        if each.error_message or not each.pool or each.key.startswith(SYNTHETIC_PREFIX)
    )
    erased = erased_among(record.user_id for record in telling)
    return [_anonymous(record) if record.user_id in erased else record for record in records]


def _anonymous(record: Record) -> Record:
    key = erased_key_id(record.user_id) if SYNTHETIC_ID.fullmatch(record.key) else record.key
    return replace(record, key=key, error_message="", model=record.model if record.pool else "")


def rewrite_stored(user_id: int) -> None:
    """In short transactions. It can be repeated, and run by two replicas at once."""
    new = erased_key_id(user_id)
    is_old_key = Q(key__startswith=SYNTHETIC_PREFIX) & ~Q(key=new)
    records = UsageRecord.objects.filter(user_id=user_id).order_by("finished_at")
    rest = telling = records.filter(is_old_key | ~Q(error_message="") | (Q(pool="") & ~Q(model="")))
    while page := list(rest.values_list("pk", "finished_at")[:RECORDS_PER_BATCH]):
        UsageRecord.objects.filter(pk__in=[pk for pk, _ in page]).update(
            key=Case(When(is_old_key, then=Value(new)), default=F("key")),
            model=Case(When(pool="", then=Value("")), default=F("model")),
            error_message="",
        )
        rest = telling.filter(finished_at__gte=page[-1][1])
    rollups, adjustments = (
        table.objects.filter(is_old_key, user_id=user_id) for table in (Rollup, Adjustment)
    )
    for old in {
        key for rows in (rollups, adjustments) for key in rows.values_list("key", flat=True).distinct()
    }:
        with transaction.atomic():
            _move(rollups.filter(key=old), {"key": new}, ALL_SUMS)
            _move(
                ScopeSpend.objects.filter(scope=f"key:{old}"), {"scope": f"key:{new}"}, ("cost", "adjusted")
            )
            Adjustment.objects.filter(scope=f"key:{old}").update(scope=f"key:{new}")
            adjustments.filter(key=old).update(key=new)


def _move(rows: QuerySet[Any], to: dict[str, str], sums: Sequence[str]) -> None:
    """Where the table has such a row already, the two are added up."""
    try:
        with transaction.atomic():
            rows.update(**to)
    except IntegrityError:
        table, identity = rows.model.objects, rows.model._meta.constraints[0].fields
        for row in rows.select_for_update().values():
            twin, old = (
                table.filter(**{name: row[name] for name in identity} | to),
                table.filter(pk=row["id"]),
            )
            if twin.update(**{name: F(name) + row[name] for name in sums}):
                old.delete()
            else:
                old.update(**to)
