"""Takes and restores a snapshot of PostgreSQL, as the rows of each table. The migrations make the schema.

`pg_restore` would commit before the audit log is verified, and `pg_dump` must be as new as the server.
"""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from django.db import connection, transaction
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader

from llmflow.backup.archive import Manifest, Refused
from llmflow.core import config
from llmflow.core.db.migrations import MIGRATION_LOCK, existing_columns
from llmflow.core.db.postgres import is_behind_pooler

CHUNK_BYTES = 1024 * 1024
WATCH_MARGIN_SECONDS = 1


@contextlib.contextmanager
def snapshot(scratch: Path) -> Iterator[None]:
    """Inside it, queries read one unchanging state of the database."""
    tables = _own_tables()
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        # A table that a migration rewrote after the snapshot began would look empty. Writers do not wait.
        cursor.execute(f"LOCK TABLE {_quoted(tables)} IN ACCESS SHARE MODE")
        if _own_tables() != tables:
            raise Refused("a migration is running; try again")
        yield


def save(archive: ZipFile, manifest: Manifest) -> None:
    with connection.cursor() as cursor:
        for table in _own_tables():
            manifest.columns[table] = sorted(existing_columns(table))
            with (
                archive.open(_member(table), "w", force_zip64=True) as file,
                _copying(cursor, table, manifest, "TO STDOUT") as copy,
            ):
                # Each row comes alone, and compressing them one by one would take several times as long.
                rows = bytearray()
                for row in copy:
                    rows += row
                    if len(rows) >= CHUNK_BYTES:
                        file.write(rows)
                        rows.clear()
                file.write(rows)
            for sequence in connection.introspection.get_sequences(cursor, table):
                cursor.execute(f"SELECT last_value FROM {_quoted([sequence['name']])}")
                manifest.sequences.append((table, sequence["column"], cursor.fetchone()[0]))


def require_unused() -> None:
    """Every replica keeps a connection open. Those of other users, such as a monitor's, do not count."""
    # The transaction keeps one of a pooler's sessions for all of these queries.
    with transaction.atomic(), connection.cursor() as cursor:
        others = _other_sessions(cursor)
        if is_behind_pooler(connection.connection):
            # A pooler's sessions say nothing of its clients. A replica shows itself by reading the budgets.
            cursor.execute("SELECT pg_sleep(%s)", [config.current().budget_refresh + WATCH_MARGIN_SECONDS])
            others = _other_sessions(cursor) - others
    if clients := ", ".join(sorted({client for client, *_ in others})):
        raise Refused(f"the database is in use from {clients}; stop every replica")


def _other_sessions(cursor: Any) -> set[tuple[Any, ...]]:
    """Each one's address, process and time of last use. The one that holds our lock is left out."""
    cursor.execute("SELECT pg_stat_clear_snapshot()")
    cursor.execute(
        "SELECT coalesce(host(client_addr), 'its own machine'), pid, state_change FROM pg_stat_activity "
        "WHERE datname = current_database() AND usename = session_user "
        "AND backend_type = 'client backend' AND pid <> pg_backend_pid() AND pid NOT IN ("
        "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted "
        "AND (classid::bigint << 32) + objid::bigint = %s)",
        [MIGRATION_LOCK],
    )
    return set(cursor.fetchall())


@contextlib.contextmanager
def replacing(archive: ZipFile, manifest: Manifest) -> Iterator[None]:
    """Inside it, queries go to the restored database. That replaces the old one only if all ends well."""
    with transaction.atomic(), connection.cursor() as cursor:
        if old_tables := _own_tables():
            cursor.execute(f"DROP TABLE {_quoted(old_tables)}")
        _create_tables(manifest)
        # The migrations leave rows of their own, which the backup has too.
        cursor.execute(f"TRUNCATE {_quoted(manifest.columns)}")
        for table in manifest.columns:
            with (
                archive.open(_member(table)) as file,
                _copying(cursor, table, manifest, "FROM STDIN") as copy,
            ):
                while rows := file.read(CHUNK_BYTES):
                    copy.write(rows)
        for table, column, value in manifest.sequences:
            cursor.execute("SELECT setval(pg_get_serial_sequence(%s, %s), %s)", [table, column, value])
        cursor.execute(f"ANALYZE {_quoted(manifest.columns)}")
        connection.check_constraints()
        yield


def _own_tables() -> list[str]:
    """Those that the database's migrations have made. An operator's own tables are left alone."""
    loader = MigrationLoader(connection)
    state = loader.project_state([name for name in loader.applied_migrations if name in loader.graph.nodes])
    own = {model._meta.db_table for model in state.apps.get_models(include_auto_created=True)}
    return [table for table in connection.introspection.table_names() if table in own | {"django_migrations"}]


def _create_tables(manifest: Manifest) -> None:
    # PostgreSQL alters no table that has checks waiting for the commit, so they are made at each step.
    executor = MigrationExecutor(connection, lambda *step: connection.check_constraints())
    wanted = {(app, name) for app, name in manifest.migrations}
    plan = executor.migration_plan(executor.loader.graph.leaf_nodes())
    executor.migrate([], [step for step in plan if (step[0].app_label, step[0].name) in wanted])


@contextlib.contextmanager
def _copying(cursor: Any, table: str, manifest: Manifest, direction: str) -> Iterator[Any]:
    statement = f"COPY {_quoted([table])} ({_quoted(manifest.columns[table])}) {direction}"
    with connection.wrap_database_errors:
        # The text of dates and durations would otherwise follow each server's own settings.
        cursor.execute("SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres")
        with cursor.copy(statement) as copy:
            yield copy


def _member(table: str) -> str:
    return f"tables/{table}.copy"


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(map(connection.ops.quote_name, names))
