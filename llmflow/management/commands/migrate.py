import contextlib
from typing import Any

from django.core.management import CommandError
from django.core.management.commands import migrate
from django.db import connection, transaction
from django.db.migrations import Migration

from accounts import audit
from llmflow.core.db.fitness import missing_rights
from llmflow.core.db.migrations import migration_lock, missing_migrations, note_unnoted_migrations


class Command(migrate.Command):
    """Django's command, but a migration commits together with the note that it was applied."""

    help = "Apply migrations, as `serve` does when it starts."
    stealth_options = ("any_key",)

    def handle(self, *args: Any, **options: Any) -> None:
        with migration_lock(), contextlib.ExitStack() as self._one_migration:
            if not options.get("any_key"):
                audit.check_key()
            if not (options["plan"] or options["check_unapplied"]):
                if missing_migrations() and (problem := next(missing_rights(to_migrate=True), None)):
                    raise CommandError(f"cannot migrate the database: {problem}")
                note_unnoted_migrations()
            super().handle(*args, **options)

    def migration_progress_callback(
        self, action: str, migration: Migration | None = None, fake: bool = False
    ) -> None:
        if action in ("apply_start", "unapply_start") and migration and migration.atomic:
            # SQLite needs its foreign keys off for a change of schema, and cannot do that in a transaction.
            self._one_migration.enter_context(connection.constraint_checks_disabled())
            self._one_migration.enter_context(transaction.atomic())
        elif action in ("apply_success", "unapply_success"):
            self._one_migration.close()
            if connection.in_atomic_block:
                # As in a restore. PostgreSQL alters no table that has checks waiting for the commit.
                connection.check_constraints()
        super().migration_progress_callback(action, migration, fake)
