"""The spool's files. The writing process holds a lock on its own, so one that can be locked has no writer."""

import fcntl
import os
import time
import uuid
from collections import deque
from pathlib import Path

from budgets.ledger.lines import Place
from llmflow.core import files

SUFFIX = ".v2.spool"
FORMAT_1_SUFFIX = ".v1.spool"
GROWTH_BYTES = 256 * 1024


def spool_files(folder: Path) -> list[Path]:
    return [path for suffix in (FORMAT_1_SUFFIX, SUFFIX) for path in folder.glob(f"*{suffix}")]


class Segment:
    def __init__(self, path: Path, descriptor: int, *, is_adopted: bool) -> None:
        self.path, self.is_adopted, self.opened_at = path, is_adopted, time.time()
        # A file object, so that a thread which outlives `close` fails rather than use another file's number.
        self._file = os.fdopen(descriptor, "r+b", buffering=0)
        self.size = self._allocated = os.fstat(descriptor).st_size
        # Everything up to here is in the database.
        self.stored = Place()
        # Everything before this offset is on the disk.
        self.synced = 0
        # Linux drops what it failed to write, and reports success from then on. So one failure is final.
        self.sync_failed = False
        self.damaged = False
        # The records that this process has appended, and that are not stored yet.
        self.backlog = 0
        # Where those of them end whose request reached no engine.
        self.unserved: deque[int] = deque()

    @classmethod
    def create(cls, folder: Path) -> "Segment":
        path = folder / f"{uuid.uuid4().hex}{SUFFIX}"
        # It gets its real name only once it is locked, or another worker might adopt it.
        draft = path.with_suffix(".new")
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        draft.rename(path)
        return cls(path, descriptor, is_adopted=False)

    @classmethod
    def adopt(cls, path: Path) -> "Segment | None":
        """Takes over a file whose writer has died; None if it is alive or another was quicker."""
        try:
            descriptor = os.open(path, os.O_RDWR)
        except FileNotFoundError:
            return None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.stat()
        except (BlockingIOError, FileNotFoundError):
            os.close(descriptor)
            return None
        return cls(path, descriptor, is_adopted=True)

    def make_room(self, spare_bytes: int) -> None:
        """Takes disk space now, so that a later append cannot find the disk full. Raises OSError."""
        if (wanted := self.size + spare_bytes) > self._allocated:
            _allocate(self._file.fileno(), self._allocated, wanted + GROWTH_BYTES)
            self._allocated = wanted + GROWTH_BYTES

    def append(self, lines: bytes) -> None:
        if os.pwrite(self._file.fileno(), lines, self.size) != len(lines):
            raise OSError("short write")
        self.size += len(lines)
        self._allocated = max(self._allocated, self.size)

    def read(self, start: int, end: int) -> bytes:
        data = os.pread(self._file.fileno(), end - start, start)
        # Where a dead writer stopped is not known, so the zeros at the end are taken for unused space.
        return data.rstrip(b"\0") if self.is_adopted else data

    def is_durable(self, end: int) -> bool:
        return max(self.synced, self.stored.offset) >= end

    def needs_sync(self, end: int) -> bool:
        return not (self.is_durable(end) or self.sync_failed or self._file.closed)

    def sync(self) -> None:
        """Blocks. Raises OSError, or ValueError if the file has been closed."""
        size = self.size
        # Without the file's times, where that can be done: they would wait for the file system's journal.
        getattr(os, "fdatasync", os.fsync)(self._file.fileno())
        if not self.synced:
            # A new file can only be found again if the folders that lead to it are on the disk too.
            for folder in self.path.parents[:2]:
                files.sync(folder)
        self.synced = size

    @property
    def is_stored(self) -> bool:
        return self.stored.offset == self.size

    def close(self) -> None:
        """Removes the file if all of it is stored. One with unreadable lines is kept for the operator."""
        with self._file:
            if self.is_stored and self.damaged:
                self.path.rename(self.path.with_suffix(".damaged"))
            elif self.is_stored:
                self.path.unlink(missing_ok=True)


def _allocate(descriptor: int, start: int, end: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, start, end - start)
    elif os.pwrite(descriptor, bytes(end - start), start) != end - start:
        raise OSError("short write")
