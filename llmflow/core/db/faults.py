"""Says why the database failed. SQLite reports most effects of a full disk as "disk I/O error"."""

import errno
import sqlite3
import tempfile
from pathlib import Path

from django.conf import settings

# A disk with less room than this counts as full: neither SQLite nor the spool can rely on it.
PROBE_BYTES = 512 * 1024
NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_DISK_FAULTS = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN}


def full_disk(folder: Path) -> str | None:
    """Says so if the folder has no room. It tries a write, since free space does not show a quota."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(PROBE_BYTES))
    except OSError as error:
        if error.errno in NO_ROOM:
            return f"the disk is full at {folder}"
    return None


def cause_of(error: BaseException, folder: Path | None = None) -> str:
    """One line, for the operator. `folder` is where SQLite was writing, if not in `data_dir`."""
    # The low byte is the kind of fault, and the rest says which call met it.
    code = getattr(error.__cause__ or error, "sqlite_errorcode", 0) & 0xFF
    for suspect in filter(None, (folder, settings.DATA_DIR) if code in _DISK_FAULTS else ()):
        if found := full_disk(suspect):
            return found
    # A failed statement may have given its room back by now.
    return "the disk is full" if code == sqlite3.SQLITE_FULL else str(error).partition("\n")[0]


def cause_of_file_error(error: OSError, folder: Path) -> str:
    if error.errno in NO_ROOM:
        return f"the disk is full at {folder}"
    return f"{error.filename or folder}: {error.strerror}"
