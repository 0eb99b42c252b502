"""What `serve` does once, before any worker starts."""

import contextlib
import resource

from django.core.management import call_command
from django.db import connection

from accounts import audit
from llmflow.core.db.migrations import migration_lock, missing_migrations

MAX_DESCRIPTORS = 1 << 20


def prepare_database() -> None:
    # The lock waits for a restore, as well as for another replica's migrations.
    with migration_lock():
        missing = missing_migrations()
    if missing:
        call_command("migrate", verbosity=0, skip_checks=True)
    audit.claim_key()
    connection.close()
    if close_pool := getattr(connection, "close_pool", None):
        close_pool()


def allow_many_sockets() -> None:
    """Raises the limit on open files, which is usually 1024: each stream takes two sockets."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MAX_DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
