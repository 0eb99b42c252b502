from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management import CommandError, CommandParser
from django.db import Error, connection

from accounts.audit import BrokenChain
from llmflow.backup.archive import Refused
from llmflow.backup.restore import restore_backup
from llmflow.core import config
from llmflow.core.db.connections import using_database
from llmflow.core.db.faults import cause_of, cause_of_file_error
from llmflow.management import base


class Command(base.Command):
    help = "Put a backup in the place of a stopped installation's database, and verify its audit log."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", type=Path, help="what `backup` wrote")
        parser.add_argument("--overwrite", action="store_true", help="replace a database that holds data")
        parser.add_argument(
            "--exact", action="store_true", help="apply no migration, and undo later revocations too"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        if config.current().store.kind == "memory":
            raise CommandError("a memory store is out of any command's reach")
        try:
            # Without the pool, whose spare connections would look like a replica's.
            with using_database(connection.settings_dict):
                head = restore_backup(
                    options["file"], overwrite=options["overwrite"], exact=options["exact"], tell=self.tell
                )
        except Refused as error:
            raise CommandError(f"nothing was restored: {error}") from None
        except BrokenChain as error:
            raise CommandError(f"nothing was restored: in the backup's audit log, {error}") from None
        except Error as error:
            raise CommandError(f"nothing was restored: {cause_of(error)}") from None
        except OSError as error:
            raise CommandError(f"cannot restore: {cause_of_file_error(error, settings.DATA_DIR)}") from None
        self.tell("The audit log is intact. Its head:")
        self.stdout.write(str(head))
