"""Takes and restores a snapshot of SQLite."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

from django.db import connection

from llmflow.backup.archive import Manifest, Refused, extract
from llmflow.core import files
from llmflow.core.data_dir import DATABASE
from llmflow.core.db import settings as db_settings
from llmflow.core.db.connections import using_database


@contextlib.contextmanager
def snapshot(scratch: Path) -> Iterator[None]:
    """Inside it, queries read one unchanging state of the database."""
    with connection.cursor() as cursor:
        cursor.execute("VACUUM INTO %s", [str(scratch / DATABASE)])
    (scratch / DATABASE).chmod(0o600)
    with using_database(db_settings.sqlite(scratch / DATABASE)):
        yield


def save(archive: ZipFile, manifest: Manifest) -> None:
    archive.write(_path(), DATABASE)


def require_unused() -> None:
    """Also folds the `-wal` file into the database. SQLite does that only for its sole connection."""
    connection.close()
    try:
        with contextlib.closing(sqlite3.connect(_path(), timeout=0)) as only:
            only.execute("PRAGMA journal_mode=DELETE")
    except sqlite3.DatabaseError as error:
        # Any other fault means damage, which is what a restore is for.
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise Refused(f"{_path()} is in use; stop the gateway and whatever else has it open") from None


@contextlib.contextmanager
def replacing(archive: ZipFile, manifest: Manifest) -> Iterator[None]:
    """Inside it, queries go to the restored database. That replaces the old one only if all ends well."""
    path = _path()
    with files.draft_folder(path) as scratch:
        extract(archive, DATABASE, scratch / DATABASE)
        with using_database(db_settings.sqlite(scratch / DATABASE)):
            yield
            require_unused()
        require_unused()
        # A damaged database keeps these, and they would be applied to the new one.
        for suffix in ("-wal", "-shm", "-journal"):
            path.with_name(path.name + suffix).unlink(missing_ok=True)
        files.move_into_place(scratch / DATABASE, path)


def _path() -> Path:
    return Path(connection.settings_dict["NAME"]).resolve()
