"""Copies a SQLite database into PostgreSQL, row for row.

`dumpdata` would cut times to milliseconds, which breaks the audit chain, and `loaddata` saves rows singly.
"""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from django.apps import apps
from django.core.management.color import no_style
from django.db import connection, models, transaction
from django.db.migrations.recorder import MigrationRecorder

from accounts import audit
from accounts.models import AuditHead
from llmflow.importers.sources import ImportFailed

Table = type[models.Model]

# `migrate` fills these apps' tables itself, and no table of llmflow's refers to them.
SKIPPED_APPS = {"auth", "contenttypes"}


def import_sqlite(path: Path, progress: Callable[[str], None]) -> AuditHead:
    """All or nothing. Returns the head of the audit log, as verified in PostgreSQL."""
    tables = [
        table
        for table in apps.get_models(include_auto_created=True)
        if table._meta.can_migrate(connection) and table._meta.app_label not in SKIPPED_APPS
    ]
    with contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as source:
        source.execute("BEGIN")
        _check_migrations(source)
        expected = {table: source.execute(_totals_query(table)).fetchone() for table in tables}
        with transaction.atomic(), connection.cursor() as cursor:
            if used := [table._meta.db_table for table in tables if table._base_manager.exists()]:
                raise ImportFailed(f"PostgreSQL has rows in {used[0]} already; name a new, empty database")
            for table in tables:
                _copy(source, cursor, table, expected[table])
                progress(f"{table._meta.db_table}: {expected[table][0]:,} rows")
            for statement in connection.ops.sequence_reset_sql(no_style(), tables):
                cursor.execute(statement)
            return audit.verify()


def _check_migrations(source: sqlite3.Connection) -> None:
    applied = set(source.execute("SELECT app, name FROM django_migrations"))
    if differing := applied ^ set(MigrationRecorder(connection).applied_migrations()):
        name = ".".join(min(differing))
        raise ImportFailed(
            f"the databases differ in migration {name}; run this version's `migrate` on SQLite"
        )


def _totals_query(table: Table) -> str:
    has_cost = any(field.name == "cost" for field in table._meta.fields)
    return f'SELECT count(*), {"sum(cost)" if has_cost else "NULL"} FROM "{table._meta.db_table}"'


def _copy(source: sqlite3.Connection, cursor: Any, table: Table, totals: tuple[int, int | None]) -> None:
    fields, name = table._meta.local_concrete_fields, table._meta.db_table
    columns = ", ".join(f'"{field.column}"' for field in fields)
    rows = source.execute(f'SELECT {columns} FROM "{name}"')
    # Only durations need converting. PostgreSQL reads SQLite's times, JSON and booleans as they are.
    durations = {column for column, field in enumerate(fields) if isinstance(field, models.DurationField)}
    with connection.wrap_database_errors, cursor.copy(f'COPY "{name}" ({columns}) FROM STDIN') as copy:
        for row in _with_durations(rows, durations) if durations else rows:
            copy.write_row(row)
    cursor.execute(f'ANALYZE "{name}"')
    cursor.execute(_totals_query(table))
    if cursor.fetchone() != totals:
        raise ImportFailed(f"the copy of {name} does not add up to the original")


def _with_durations(rows: sqlite3.Cursor, columns: set[int]) -> Iterator[list[Any]]:
    for row in rows:
        yield [
            timedelta(microseconds=value) if column in columns and value is not None else value
            for column, value in enumerate(row)
        ]
