"""Writes records and their rollups to the database, each record once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from operator import add, attrgetter
from typing import Any

from django.db import connection, models, transaction

from budgets.ledger.record import Record
from budgets.models import Outcome, PoolUsage, Rollup, UsageRecord
from budgets.models.usage import DIMENSIONS

COUNTS = ("requests", "refused_requests", "failed_requests", "estimated_requests")
SUMS = (*COUNTS, "prompt_tokens", "completion_tokens", "cached_tokens", "cost")

_COLUMNS = [field.name for field in UsageRecord._meta.fields if field.name != "finished_at"]
_values_of = attrgetter(*_COLUMNS)
_dimensions_of = attrgetter(*DIMENSIONS)


@transaction.atomic
def store(records: Iterable[Record]) -> int:
    """Skips those already stored, since a spool may be replayed. Returns how many were new."""
    by_id = {record.id: record for record in records}
    known = set(UsageRecord.objects.filter(pk__in=by_id).values_list("pk", flat=True))
    new = [record for record in by_id.values() if record.id not in known]
    if new:
        rows = [(_moment(record.finished_at), *_values_of(record)) for record in new]
        _insert(UsageRecord, ("finished_at", *_COLUMNS), rows)
        add_to(Rollup, ("start", "span", *DIMENSIONS), SUMS, _rollups(new))
        add_to(PoolUsage, ("start", "pool", "org"), ("usage",), _pool_usage(new))
    return len(new)


def add_to(
    table: type[models.Model],
    identity: Sequence[str],
    sums: Sequence[str],
    amounts: Mapping[tuple[Any, ...], Sequence[float]],
) -> None:
    """Adds to rows that may not exist yet, which the ORM's upsert cannot do: it only overwrites.

    The first column of `identity` is a time, given as a Unix timestamp.
    """
    quote = connection.ops.quote_name
    name = quote(table._meta.db_table)
    updates = ", ".join(
        f"{quote(column)} = {name}.{quote(column)} + excluded.{quote(column)}" for column in sums
    )
    # One order for every writer, so that two replicas cannot deadlock.
    rows = [(_moment(key[0]), *key[1:], *amounts[key]) for key in sorted(amounts)]
    _insert(
        table,
        (*identity, *sums),
        rows,
        f"ON CONFLICT ({', '.join(map(quote, identity))}) DO UPDATE SET {updates}",
    )


def _insert(table: type[models.Model], columns: Sequence[str], rows: list[Any], suffix: str = "") -> None:
    # `bulk_create` would cost more for each record than relaying its request did.
    quote = connection.ops.quote_name
    names, places = ", ".join(map(quote, columns)), ", ".join(["%s"] * len(columns))
    with connection.cursor() as cursor:
        cursor.executemany(
            f"INSERT INTO {quote(table._meta.db_table)} ({names}) VALUES ({places}) {suffix}", rows
        )


def _moment(timestamp: float) -> Any:
    return connection.ops.adapt_datetimefield_value(datetime.fromtimestamp(timestamp, UTC))


def _rollups(records: list[Record]) -> dict[tuple[Any, ...], Sequence[int]]:
    totals: dict[tuple[Any, ...], Sequence[int]] = defaultdict(lambda: (0,) * len(SUMS))
    spans = Rollup.Span.values
    for record in records:
        amounts, dimensions = _amounts(record), _dimensions_of(record)
        for span in spans:
            key = (record.finished_at // span * span, span, *dimensions)
            totals[key] = tuple(map(add, totals[key], amounts))
    return totals


def _amounts(record: Record) -> tuple[int, ...]:
    refused = record.outcome == Outcome.REFUSED
    failed = record.outcome in (Outcome.FAILED, Outcome.PARTIAL)
    tokens = (record.prompt_tokens or 0, record.completion_tokens or 0, record.cached_tokens or 0)
    return (not refused, refused, failed, record.estimated, *tokens, record.cost)


def _pool_usage(records: list[Record]) -> dict[tuple[Any, ...], list[int]]:
    totals: dict[tuple[Any, ...], list[int]] = defaultdict(lambda: [0])
    for record in records:
        if record.usage:
            totals[record.finished_at // 3600 * 3600, record.pool, record.org][0] += record.usage
    return totals
