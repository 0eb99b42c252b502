"""Moves a spool file's lines to the database, each once. All of this runs on a worker thread."""

import hashlib
import logging
from itertools import islice
from typing import NamedTuple

from django.db import DatabaseError, DataError

from budgets.ledger.format_1 import stored_before_positions
from budgets.ledger.lines import Place, read_lines, standing_notes
from budgets.ledger.positions import advancing
from budgets.ledger.record import Record
from budgets.ledger.scopes import scopes_of
from budgets.ledger.segments import FORMAT_1_SUFFIX, Segment
from budgets.ledger.store import store

logger = logging.getLogger(__name__)

# PostgreSQL's code for a value too long for an index, which it reports in the same class as an outage.
LIMIT_EXCEEDED = "54000"

# A record, and where it was found.
Found = tuple[Record, str]


class Batch(NamedTuple):
    end: Place
    records: int
    # Those of them that were not in the database before.
    new: int
    # Those whose spend may have grown.
    scopes: set[str]


def store_batch(segment: Segment, start: Place, end: int, max_lines: int) -> Batch:
    """Stores the lines that follow `start`. After a dead process's last line, its notes become records."""
    data = segment.read(start.offset, end)
    lines = list(islice(read_lines(data, start), max_lines))
    reached = lines[-1].end if lines else start
    damage = [f"line {line.end.number}: {line.damage}" for line in lines if line.damage]
    records, notes, new = [record for line in lines for record in line.records], [], 0
    if records:
        with advancing(_source(segment)) as stored:
            if not stored.position and _is_format_1(segment):
                stored.position = stored_before_positions(segment.read(0, end), segment.path.name)
            unstored = [line for line in lines if line.end.offset > stored.position]
            found = [(record, f"line {line.end.number}") for line in unstored for record in line.records]
            new = _store_what_fits(found, damage)
            stored.position = max(stored.position, reached.offset)
            # Kept in the database, since a later reader starts after what was skipped.
            segment.damaged = stored.damaged = stored.damaged or segment.damaged or bool(damage)
    if reached.offset == start.offset + len(data):
        reached = reached._replace(offset=end)
        if segment.is_adopted:
            notes = standing_notes(segment.read(0, segment.size))
            new += _store_notes(notes, segment, damage)
    for problem in damage:
        segment.damaged = True
        logger.error("%s, %s. It is skipped, and the file will be kept as .damaged", segment.path, problem)
    scopes = {scope for record in records + notes if record.cost for scope in scopes_of(record)}
    return Batch(reached, len(records), new, scopes)


def _store_notes(notes: list[Record], segment: Segment, damage: list[str]) -> int:
    if not notes:
        return 0
    with advancing(f"notes of {_source(segment)}") as stored:
        found = [] if stored.position else [(note, f"the note of {note.id}") for note in notes]
        new = _store_what_fits(found, damage)
        stored.position = 1
        segment.damaged = stored.damaged = stored.damaged or segment.damaged or bool(damage)
    return new


def _is_format_1(segment: Segment) -> bool:
    return segment.path.name.endswith(FORMAT_1_SUFFIX)


def _source(segment: Segment) -> str:
    """Mended lines may be saved in format 1 under any name, so such a file is known by its content."""
    if _is_format_1(segment):
        return hashlib.sha256(segment.read(0, segment.size)).hexdigest()
    return segment.path.name


def _store_what_fits(found: list[Found], damage: list[str]) -> int:
    """Skips a record that the database rejects, or it would block the spool and then all requests."""
    try:
        return store([record for record, _ in found])
    except (DatabaseError, OverflowError) as error:
        is_too_long = getattr(error.__cause__, "sqlstate", None) == LIMIT_EXCEEDED
        if not (is_too_long or isinstance(error, DataError | OverflowError)):
            raise
    if half := len(found) // 2:
        return sum(_store_what_fits(part, damage) for part in (found[:half], found[half:]))
    damage.append(f"{found[0][1]}: the database cannot hold one of its values")
    return 0
