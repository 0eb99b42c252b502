from pathlib import Path
from typing import Any

from django.core.management import CommandError, CommandParser
from django.db import Error

from accounts.audit import BrokenChain
from llmflow.backup.archive import Refused
from llmflow.backup.take import take_backup
from llmflow.core import config, files
from llmflow.core.db.faults import cause_of, cause_of_file_error
from llmflow.management import base


class Command(base.Command):
    help = "Write the database, its audit head, the secret key, the spool and batches' files into one file."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", type=Path, help="an earlier backup in it is replaced")
        parser.add_argument("--without-files", action="store_true", help="leave out the files of batches")

    def handle(self, *args: Any, **options: Any) -> None:
        path = options["file"].resolve()
        if config.current().store.kind == "memory":
            raise CommandError("a memory store is out of any command's reach")
        if path.is_dir():
            raise CommandError(f"{path} is a folder; name a file, such as {path / 'llmflow.zip'}")
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with files.draft_folder(path) as scratch:
                try:
                    head = take_backup(path, scratch, with_files=not options["without_files"])
                except Error as error:
                    # While the draft still takes its room, so that a full disk is seen.
                    raise Refused(cause_of(error, scratch)) from None
        except Refused as error:
            raise CommandError(f"no backup was made: {error}") from None
        except BrokenChain as error:
            raise CommandError(
                f"no backup was made: in the audit log, {error}; see `audit new-chain`"
            ) from None
        except OSError as error:
            raise CommandError(f"no backup was made: {cause_of_file_error(error, path.parent)}") from None
        self.tell(f"Wrote {path}. It holds the secret key. Keep its audit head somewhere else:")
        self.stdout.write(str(head))
