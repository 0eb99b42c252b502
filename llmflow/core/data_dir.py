"""The data folder. All that llmflow keeps there is for its owner alone."""

import atexit
import contextlib
import fcntl
import functools
import os
import shutil
import stat
import tempfile
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured

from llmflow.core import files
from llmflow.core.config import Config
from llmflow.core.config.secrets import create_secret_file

DATABASE, SECRET_KEY, SPOOL, LOCK = "llmflow.sqlite3", "secret.key", "spool", "gateway.lock"
FILES = "batch-files"
# Each also stands for the names that begin with it, such as SQLite's `-wal` file.
OWN_NAMES = (DATABASE, SECRET_KEY, SPOOL, LOCK, FILES)
GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def prepare_data_dir(config: Config) -> Path:
    if config.store.kind == "memory":
        folder = Path(tempfile.mkdtemp(prefix="llmflow-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        create_secret_file(folder / SECRET_KEY)
        return folder
    folder = config.data_dir
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if config.store.kind == "sqlite":
            _create_private_file(folder / DATABASE)
        _close_to_others(folder)
    except OSError as error:
        raise ImproperlyConfigured(
            f"cannot keep data_dir for this user alone: {error.filename}: {error.strerror}"
        ) from None
    return folder


@functools.cache
def claim_data_dir(folder: Path) -> None:
    """Until this process ends, however it ends. A second gateway would double every limit."""
    # The database may be a link to the one in another gateway's folder.
    for place in {folder.resolve(), (folder / DATABASE).resolve().parent}:
        try:
            fcntl.flock(os.open(place / LOCK, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ImproperlyConfigured(
                f"another gateway is using {place}; stop it, or give this one a data_dir of its own"
            ) from None
        except OSError as error:
            raise ImproperlyConfigured(f"cannot lock {place / LOCK}: {error.strerror}") from None


def has_running_gateway(folder: Path) -> bool:
    """Each process that serves holds a lock on its file in the spool."""
    return any(map(files.is_locked, (folder / SPOOL).glob("*")))


def _create_private_file(path: Path) -> None:
    """SQLite would create a database by the umask. It gives the files beside one the database's own mode."""
    with contextlib.suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)


def _close_to_others(folder: Path) -> None:
    entries = list(folder.iterdir())
    own = [entry for entry in entries if entry.name.startswith(OWN_NAMES)]
    for entry in own:
        try:
            # Stored files are encrypted, and have too many parts to look at for every command.
            for path in (entry,) if entry.name == FILES else (entry, *entry.rglob("*")):
                _make_private(path)
        except PermissionError:
            # A copy that another user made, as root may before an upgrade, is theirs to close.
            if entry.name in OWN_NAMES:
                raise
    # A folder that also holds other things, or is a volume of root's, is not llmflow's to close.
    if own == entries and folder.stat().st_uid == os.geteuid():
        _make_private(folder)


def _make_private(path: Path) -> None:
    # A running gateway may remove a file at any moment.
    with contextlib.suppress(FileNotFoundError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & GROUP_AND_OTHERS:
            path.chmod(mode & ~GROUP_AND_OTHERS)
