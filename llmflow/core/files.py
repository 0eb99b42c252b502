"""Writes files so that a kill or a power cut leaves them whole."""

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


def sync(path: Path) -> None:
    """Of a file, its content. Of a folder, the names in it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move_into_place(draft: Path, path: Path) -> None:
    """Whenever this is cut short, `path` is whole: either the old file or the new one."""
    draft.chmod(0o600)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


@contextlib.contextmanager
def draft_folder(path: Path) -> Iterator[Path]:
    """A private folder on the same disk as `path`. Those that a killed process left are removed first."""
    prefix = f"{path.name}.draft-"
    for left in path.parent.glob(f"{glob.escape(prefix)}*"):
        if not is_locked(left / ".lock"):
            shutil.rmtree(left, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as folder:
        (lock := Path(folder, ".lock")).touch(mode=0o600)
        with locked(lock):
            yield Path(folder)


@contextlib.contextmanager
def locked(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Locks a file or a folder. The lock ends with its process, however that ends."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def is_locked(path: Path) -> bool:
    try:
        with contextlib.suppress(FileNotFoundError), locked(path, fcntl.LOCK_SH | fcntl.LOCK_NB):
            pass
    except BlockingIOError:
        return True
    return False
