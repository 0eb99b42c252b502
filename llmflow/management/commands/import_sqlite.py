import sqlite3
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management import CommandError, CommandParser, call_command
from django.db import DataError, IntegrityError, connection

from accounts.audit import BrokenChain
from budgets.ledger.segments import Segment, spool_files
from llmflow.core.data_dir import DATABASE, SPOOL
from llmflow.core.db.faults import cause_of
from llmflow.importers.sources import ImportFailed
from llmflow.importers.sqlite import import_sqlite
from llmflow.management import base


class Command(base.Command):
    help = "Copy a stopped installation's SQLite database into the configuration's empty PostgreSQL."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", nargs="?", type=Path, help="default: llmflow.sqlite3 in data_dir")

    def handle(self, *args: Any, **options: Any) -> None:
        path = options["file"] or settings.DATA_DIR / DATABASE
        if connection.vendor != "postgresql":
            raise CommandError('the configuration must name the new database: store { kind = "postgres" }')
        if not path.is_file():
            raise CommandError(f"there is no {path}")
        self._check_spool(path.parent / SPOOL)
        call_command("migrate", verbosity=0, skip_checks=True)
        try:
            head = import_sqlite(path, self.tell)
        except (ImportFailed, sqlite3.Error, DataError, IntegrityError) as error:
            raise CommandError(f"nothing was copied: {cause_of(error, path.parent)}") from None
        except BrokenChain as error:
            raise CommandError(f"nothing was copied: in the audit log, {error}") from None
        self.tell("Row counts and costs agree, and the audit log is intact. Its head:")
        self.stdout.write(str(head))

    def _check_spool(self, folder: Path) -> None:
        for path in spool_files(folder):
            if not (segment := Segment.adopt(path)):
                raise CommandError("a gateway is still running on that data folder; stop it first")
            segment.close()
            if path.exists() and folder.parent.resolve() != settings.DATA_DIR.resolve():
                raise CommandError(f"{path} may hold unstored records; move it to the new data_dir's spool")
