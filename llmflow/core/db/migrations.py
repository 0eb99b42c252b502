"""What a database has had of the migrations, and the lock under which it gets the rest."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from llmflow.core import files

# The ID of a PostgreSQL advisory lock. Any number would do, as long as every replica uses the same.
MIGRATION_LOCK = int.from_bytes(b"llmflow")
LOCK_RETRY_SECONDS = 0.1
# The first release noted these after their commit, so a kill could leave their tables without the note.
NOTED_LATE = [
    ("contenttypes", "0001_initial"),
    ("auth", "0001_initial"),
    ("accounts", "0001_initial"),
    ("budgets", "0001_initial"),
    ("identity", "0001_initial"),
    ("identity", "0002_succession"),
    ("proxy", "0001_initial"),
    ("scim", "0001_initial"),
]

# A restore holds the lock while it migrates.
_holds_lock = ContextVar("holds_lock", default=False)


def missing_migrations() -> list[str]:
    executor = MigrationExecutor(connection)
    return [str(migration) for migration, _ in executor.migration_plan(executor.loader.graph.leaf_nodes())]


@contextlib.contextmanager
def migration_lock() -> Iterator[None]:
    """Processes that start together take turns, so the first migrates and the others find nothing to do."""
    if connection.vendor == "sqlite":
        with files.locked(Path(connection.settings_dict["NAME"]).parent):
            yield
    elif _holds_lock.get():
        yield
    else:
        with _advisory_lock():
            held = _holds_lock.set(True)
            try:
                yield
            finally:
                _holds_lock.reset(held)


@contextlib.contextmanager
def _advisory_lock() -> Iterator[None]:
    """Held by a transaction on a connection of its own. PgBouncer would hand a session's lock to others."""
    import psycopg

    with connection.wrap_database_errors:
        holder = psycopg.connect(**connection.get_connection_params())
    with contextlib.closing(holder):
        with connection.wrap_database_errors:
            # Whoever waits keeps none of a pooler's few sessions, which the lock's holder needs.
            while holder.execute("SELECT pg_try_advisory_xact_lock(%s)", [MIGRATION_LOCK]).fetchone() != (
                True,
            ):
                holder.rollback()
                time.sleep(LOCK_RETRY_SECONDS)
            holder.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        try:
            yield
        finally:
            with contextlib.suppress(psycopg.Error):
                holder.rollback()


def note_unnoted_migrations() -> None:
    """Each ran in one transaction, so if its tables and columns are there, all of it is."""
    executor = MigrationExecutor(connection)
    if not executor.recorder.has_table():
        return
    graph, noted = executor.loader.graph, set(executor.loader.applied_migrations)
    for name in NOTED_LATE:
        if name not in noted and noted.issuperset(graph.forwards_plan(name)[:-1]):
            migration = executor.loader.get_migration(*name)
            # Django looks for the tables of initial migrations only.
            migration.initial = True  # type: ignore[misc]
            if executor.detect_soft_applied(None, migration)[0]:
                executor.recorder.record_applied(*name)


def existing_columns(table: str) -> set[str]:
    """For code that reads a database which has not been migrated yet. Empty if there is no such table."""
    with connection.cursor() as cursor:
        if table not in connection.introspection.table_names(cursor):
            return set()
        return {column.name for column in connection.introspection.get_table_description(cursor, table)}
