"""What `serve` does once, before any worker starts."""

import contextlib
import resource
from collections.abc import Iterator

from django.core.management import call_command
from django.db import connection

from llmflow.core.db.queries import missing_migration

# The ID of a PostgreSQL advisory lock. Any number would do, as long as every replica uses the same.
MIGRATION_LOCK = int.from_bytes(b"llmflow")
MAX_DESCRIPTORS = 1 << 20


def migrate_once() -> None:
    """Replicas that start together take turns, so the first migrates and the others find nothing to do."""
    if missing_migration():
        with _migration_lock():
            call_command("migrate", verbosity=0, skip_checks=True)
    connection.close()
    if close_pool := getattr(connection, "close_pool", None):
        close_pool()


@contextlib.contextmanager
def _migration_lock() -> Iterator[None]:
    if connection.vendor != "postgresql":
        yield
        return
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(%s)", [MIGRATION_LOCK])
        try:
            yield
        finally:
            cursor.execute("SELECT pg_advisory_unlock(%s)", [MIGRATION_LOCK])


def allow_many_sockets() -> None:
    """Raises the limit on open files, which is usually 1024: each stream takes two sockets."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MAX_DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
