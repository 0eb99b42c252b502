"""Records on disk, between the end of their request and their arrival in the database."""

import contextlib
import logging
from pathlib import Path

import orjson

from budgets.ledger.record import Record
from budgets.ledger.segments import SUFFIX, Segment

logger = logging.getLogger(__name__)

# Every name and tag at its longest, in four-byte characters, stays under this.
MAX_RECORD_BYTES = 8 * 1024
SEGMENT_BYTES = 4 * 1024 * 1024


class Spool:
    """Room for a record is reserved before its request runs, so a finished request always has some."""

    def __init__(self, folder: Path, max_records: int) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._max_records = max_records
        self.current = Segment.create(folder)
        self.sealed: list[Segment] = []
        self.adopted: list[Segment] = []
        self.reserved = 0
        # This process's own records that are not in the database yet.
        self.backlog = 0

    def has_room(self) -> bool:
        if self.backlog + self.reserved >= self._max_records:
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
        self.current.append(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))
        self.backlog += 1

    @property
    def is_crowded(self) -> bool:
        return self.backlog * 2 >= self._max_records

    def rotate(self) -> None:
        """Starts a new file once this one is large, so that what is stored can be deleted."""
        if self.current.size < SEGMENT_BYTES:
            return
        with contextlib.suppress(OSError):
            fresh = Segment.create(self._folder)
            try:
                fresh.make_room(self.reserved * MAX_RECORD_BYTES)
            except OSError:
                fresh.close()
                raise
            self.sealed.append(self.current)
            self.current = fresh

    def adopt_orphans(self) -> None:
        for path in self._folder.glob(f"*{SUFFIX}"):
            if segment := Segment.adopt(path):
                logger.info("replaying %s, which a stopped process left", path.name)
                self.adopted.append(segment)

    def segments(self) -> list[Segment]:
        return [*self.adopted, *self.sealed, self.current]

    def mark_stored(self, segment: Segment, offset: int, lines: int) -> None:
        segment.stored = offset
        if segment not in self.adopted:
            self.backlog -= lines

    def remove_stored(self) -> None:
        for finished in (self.adopted, self.sealed):
            for segment in [segment for segment in finished if segment.stored == segment.size]:
                finished.remove(segment)
                segment.close()

    def close(self) -> None:
        for segment in self.segments():
            segment.close()
