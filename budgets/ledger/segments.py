"""The spool's files.

Format 1 is one JSON record a line, followed by the zero bytes of space taken in advance. The
writing process holds a lock on its file, so a file that can be locked has lost its writer.
"""

import fcntl
import os
import uuid
from pathlib import Path

SUFFIX = ".v1.spool"
GROWTH_BYTES = 256 * 1024
READ_BYTES = 1024 * 1024


class Segment:
    def __init__(self, path: Path, descriptor: int, size: int) -> None:
        self.path = path
        self.size = self._allocated = size
        # Everything before this offset is in the database.
        self.stored = 0
        self.damaged = False
        self._descriptor = descriptor
        self._synced = size

    @classmethod
    def create(cls, folder: Path) -> "Segment":
        path = folder / f"{uuid.uuid4().hex}{SUFFIX}"
        # It gets its real name only once it is locked, or another worker might adopt it.
        draft = path.with_suffix(".new")
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        draft.rename(path)
        return cls(path, descriptor, 0)

    @classmethod
    def adopt(cls, path: Path) -> "Segment | None":
        """Takes over a file whose writer has died; None if it is alive or another was quicker."""
        try:
            descriptor = os.open(path, os.O_RDWR)
        except FileNotFoundError:
            return None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return cls(path, descriptor, path.stat().st_size)
        except (BlockingIOError, FileNotFoundError):
            os.close(descriptor)
            return None

    def make_room(self, spare_bytes: int) -> None:
        """Takes disk space now, so that a later append cannot find the disk full. Raises OSError."""
        if (wanted := self.size + spare_bytes) > self._allocated:
            _allocate(self._descriptor, self._allocated, wanted + GROWTH_BYTES)
            self._allocated = wanted + GROWTH_BYTES

    def append(self, line: bytes) -> None:
        if os.pwrite(self._descriptor, line, self.size) != len(line):
            raise OSError("short write")
        self.size += len(line)
        self._allocated = max(self._allocated, self.size)

    def unstored_lines(self, limit: int, end: int) -> tuple[list[bytes], int]:
        """Up to `limit` lines before `end` that are not in the database yet, and the offset after them."""
        data = os.pread(self._descriptor, min(READ_BYTES, end - self.stored), self.stored)
        *lines, rest = data.split(b"\n", limit)
        # With no line end, what is left is unused space, or a record that a crash cut short.
        consumed = len(data) - len(rest) if lines else len(data)
        return lines, self.stored + consumed

    @property
    def needs_sync(self) -> bool:
        return self._synced < self.size

    def sync(self) -> None:
        size = self.size
        os.fsync(self._descriptor)
        self._synced = size

    def close(self) -> None:
        """Removes the file if all of it is stored. One with unreadable lines is kept for the operator."""
        if self.stored == self.size:
            if self.damaged:
                self.path.rename(self.path.with_suffix(".damaged"))
            else:
                self.path.unlink(missing_ok=True)
        os.close(self._descriptor)


def _allocate(descriptor: int, start: int, end: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, start, end - start)
    elif os.pwrite(descriptor, bytes(end - start), start) != end - start:
        raise OSError("short write")
