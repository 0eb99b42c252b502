"""What `serve` does once, before any worker starts."""

from django.core.management import call_command
from django.db import connection

from accounts import audit
from llmflow.core.db.migrations import migration_lock, missing_migrations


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
