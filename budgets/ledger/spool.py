"""Records on disk, between the end of their request and their arrival in the database."""

import contextlib
import logging
import time
from pathlib import Path

from budgets.ledger.lines import VOID_NOTES, Place, note_line, record_line
from budgets.ledger.record import Record
from budgets.ledger.segments import Segment, spool_files

logger = logging.getLogger(__name__)

# Every name and tag at its longest, in four-byte characters, stays under this.
MAX_RECORD_BYTES = 8 * 1024
# The most records of requests that reached no engine that may wait, whatever the spool's size.
MAX_UNSERVED = 100_000
SEGMENT_BYTES = 4 * 1024 * 1024
# So that on a quiet gateway too, what is stored does not stay in the spool for longer than it is retained.
SEGMENT_SECONDS = 3600


class Spool:
    """Room for a record is reserved before its request runs, so a finished request always has some."""

    def __init__(self, folder: Path, max_records: int) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._max_records = max_records
        self.current = Segment.create(folder)
        # The files that nobody writes to any more: this process's older ones, and those of dead ones.
        self._finished: list[Segment] = []
        # The latest note of each request that has no record yet. All of them stand in the current file.
        self._notes: dict[str, bytes] = {}
        self.reserved = 0
        # This process's own records that are not in the database yet.
        self.backlog = 0
        # Those of them whose request reached no engine. They have room of their own.
        self._unserved = 0

    def has_room(self) -> bool:
        if self.backlog - self._unserved + self.reserved >= self._max_records or self.current.sync_failed:
            return False
        try:
            self.current.make_room((self.reserved + 1) * MAX_RECORD_BYTES)
        except OSError:
            return False
        return True

    def reserve(self) -> bool:
        if room := self.has_room():
            self.reserved += 1
        return room

    def append(self, record: Record) -> None:
        """Spends one reservation."""
        self.reserved -= 1
        self._notes.pop(record.id, None)
        self._append(record_line(record))

    def append_unserved(self, record: Record) -> bool:
        """Needs no reservation, and takes none of the room for answers. Says if there was other room."""
        if self._unserved >= min(self._max_records, MAX_UNSERVED):
            return False
        line = record_line(record)
        try:
            self.current.make_room((self.reserved + 1) * MAX_RECORD_BYTES + len(line))
            self._append(line)
        except OSError:
            return False
        self.current.unserved.append(self.current.size)
        self._unserved += 1
        return True

    def _append(self, line: bytes) -> None:
        self.current.append(line)
        self.current.backlog += 1
        self.backlog += 1

    def note(self, record: Record) -> None:
        """Raises OSError rather than take the room that is reserved for records."""
        line = note_line(record)
        self.current.make_room(self.reserved * MAX_RECORD_BYTES + len(line))
        self.current.append(line)
        self._notes[record.id] = line

    def rotate(self) -> None:
        """Starts a new file once this one is large, old or unsafe, so that what is stored can be deleted."""
        old = self.current
        is_old = old.size and time.time() - old.opened_at >= SEGMENT_SECONDS
        if not (old.size >= SEGMENT_BYTES or is_old or old.sync_failed):
            return
        notes = b"".join(self._notes.values())
        with contextlib.suppress(OSError):
            fresh = Segment.create(self._folder)
            try:
                fresh.make_room(self.reserved * MAX_RECORD_BYTES + len(notes))
                if notes:
                    # Before they are written again, so that no kill leaves a note standing in two files.
                    old.append(VOID_NOTES)
            except OSError:
                fresh.close()
                raise
            self._finished.append(old)
            self.current = fresh
            fresh.append(notes)

    def adopt_orphans(self) -> None:
        for path in spool_files(self._folder):
            if segment := Segment.adopt(path):
                logger.info("replaying %s, which a stopped process left", path.name)
                self._finished.append(segment)

    def segments(self) -> list[Segment]:
        return [*self._finished, self.current]

    def mark_stored(self, segment: Segment, end: Place, records: int) -> None:
        segment.stored = end
        # Damage can hide records from the count, but none waits in a file that is stored to its end.
        done = segment.backlog if segment.is_stored else min(records, segment.backlog)
        segment.backlog -= done
        self.backlog -= done
        while segment.unserved and segment.unserved[0] <= end.offset:
            segment.unserved.popleft()
            self._unserved -= 1

    def remove_stored(self) -> None:
        for segment in [segment for segment in self._finished if segment.is_stored]:
            self._finished.remove(segment)
            segment.close()

    def close(self) -> None:
        for segment in self.segments():
            # A standing note is not stored, so its file has to stay for the next process.
            if segment is self.current and self._notes:
                segment.stored = Place()
            segment.close()
