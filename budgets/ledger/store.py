"""Writes records and their rollups to the database, each record once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC
from itertools import chain
from operator import add, attrgetter
from typing import Any

from django.db import connection, models, transaction

from budgets.ledger.erased import without_erased_people
from budgets.ledger.record import Record
from budgets.ledger.scopes import scopes_of
from budgets.models import Outcome, PoolUsage, Rollup, ScopeSpend, Span, TeamRollup, UsageRecord
from budgets.models.usage import ALL_SUMS, DIMENSIONS, TEAM_DIMENSIONS
from budgets.periods import HOUR, as_datetime, day_in, window_of

# Preparing a statement holds the GIL, so this bounds how long the event loop can be kept waiting.
ROWS_PER_STATEMENT = 50
# What the column holds. Nothing bounds how often a long batch request gives way.
MAX_ATTEMPTS = 32_767

SCOPE_DAY = ("day", "scope", "model", "grant", "reported_grant")

Totals = dict[tuple[Any, ...], Sequence[int]]

_COLUMNS = [field.name for field in UsageRecord._meta.fields if field.name != "finished_at"]
_values_of = attrgetter(*_COLUMNS)
_dimensions_of = attrgetter(*DIMENSIONS)


@transaction.atomic
def store(records: Iterable[Record]) -> int:
    """Skips those that are in the database already. Returns how many were new."""
    by_id = {record.id: record for record in records}
    known = set(UsageRecord.objects.filter(pk__in=by_id).values_list("pk", flat=True))
    new = without_erased_people([_storable(record) for record in by_id.values() if record.id not in known])
    if new:
        adapt = connection.ops.adapt_datetimefield_value
        rows = [(adapt(as_datetime(record.finished_at)), *_values_of(record)) for record in new]
        _insert(UsageRecord, ("finished_at", *_COLUMNS), rows)
        hours = _by_hour(new)
        for table, dimensions in ((Rollup, DIMENSIONS), (TeamRollup, TEAM_DIMENSIONS)):
            add_to(table, ("start", "span", *dimensions), ALL_SUMS, _rollups(hours, len(dimensions)))
        add_to(ScopeSpend, SCOPE_DAY, ("cost",), _scope_spend(new))
        add_to(PoolUsage, ("start", "pool", "org"), ("usage",), _pool_usage(new))
    return len(new)


def _storable(record: Record) -> Record:
    if record.attempts > MAX_ATTEMPTS:
        record = replace(record, attempts=MAX_ATTEMPTS, reclaims=min(record.reclaims, MAX_ATTEMPTS))
    return record if record.day else replace(record, day=day_in(UTC, record.finished_at).isoformat())


def add_to(
    table: type[models.Model],
    identity: Sequence[str],
    sums: Sequence[str],
    amounts: Mapping[tuple[Any, ...], Sequence[float]],
) -> None:
    """Adds to rows that may not exist yet, which the ORM's upsert cannot do: it only overwrites.

    The first column of `identity` is a time, given as a Unix timestamp, or a date, given as text.
    """
    quote = connection.ops.quote_name
    name = quote(table._meta.db_table)
    updates = ", ".join(
        f"{quote(column)} = {name}.{quote(column)} + excluded.{quote(column)}" for column in sums
    )
    adapt = connection.ops.adapt_datetimefield_value
    moments = {
        at: at if isinstance(at, str) else adapt(as_datetime(at)) for at in {key[0] for key in amounts}
    }
    # One order for every writer, so that two replicas cannot deadlock.
    rows = [(moments[key[0]], *key[1:], *amounts[key]) for key in sorted(amounts)]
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
    head = f"INSERT INTO {quote(table._meta.db_table)} ({names}) VALUES"
    with connection.cursor() as cursor:
        for first in range(0, len(rows), ROWS_PER_STATEMENT):
            some = rows[first : first + ROWS_PER_STATEMENT]
            values = ", ".join([f"({places})"] * len(some))
            cursor.execute(f"{head} {values} {suffix}", list(chain.from_iterable(some)))


def _by_hour(records: list[Record]) -> Totals:
    totals: Totals = {}
    for record in records:
        # Without a pool, the model's name is one that the client made up, and each would add rows for good.
        known = record if record.pool else replace(record, model="")
        _add(totals, (record.finished_at // HOUR * HOUR, *_dimensions_of(known)), _amounts(record))
    return totals


def _rollups(hours: Totals, dimensions: int) -> Totals:
    """Keeps only the first so many dimensions."""
    totals: Totals = {}
    for span in Span.values:
        for (hour, day, *rest), amounts in hours.items():
            # So a UTC month has rows for two local months at most, and not for each of its days.
            first_day = f"{day[:7]}-01" if span == "month" else day
            _add(totals, (window_of(span, hour).start, span, first_day, *rest[: dimensions - 1]), amounts)
    return totals


def _add(totals: Totals, key: tuple[Any, ...], amounts: Sequence[int]) -> None:
    totals[key] = tuple(map(add, totals[key], amounts)) if key in totals else amounts


def _amounts(record: Record) -> tuple[int, ...]:
    refused = record.outcome == Outcome.REFUSED
    failed = record.outcome in (Outcome.FAILED, Outcome.PARTIAL)
    tokens = (record.prompt_tokens or 0, record.completion_tokens or 0, record.cached_tokens or 0)
    counts = (record.count * applies for applies in (not refused, refused, failed, record.estimated))
    interruptions = (record.pauses, record.moves, record.reclaimed_slot_ms)
    return (*counts, *tokens, record.cost, *interruptions, record.audio_ms)


def _scope_spend(records: list[Record]) -> dict[tuple[Any, ...], list[int]]:
    totals: dict[tuple[Any, ...], list[int]] = defaultdict(lambda: [0])
    for record in records:
        if record.cost:
            grants = record.grants or {}
            for scope in scopes_of(record):
                totals[record.day, scope, record.model, grants.get(scope, ""), record.grant][0] += record.cost
    return totals


def _pool_usage(records: list[Record]) -> dict[tuple[Any, ...], list[int]]:
    totals: dict[tuple[Any, ...], list[int]] = defaultdict(lambda: [0])
    for record in records:
        if record.usage:
            totals[record.finished_at // HOUR * HOUR, record.pool, record.org][0] += record.usage
    return totals
