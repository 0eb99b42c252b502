"""What a spool file holds.

Format 1 is one JSON record a line, followed by the zero bytes of space taken in advance. Format 2 adds
two kinds of line. A note is the record that a running request leaves if its process dies. It stands until
a later line of the same file replaces it: another note, the request's record, or the line that voids all
notes. So what a file yields depends on no other file, and on no record that may have been deleted.
"""

import io
from collections.abc import Iterator
from dataclasses import fields
from datetime import date
from functools import lru_cache
from typing import NamedTuple, get_args

import orjson

from budgets.ledger.record import Record
from budgets.models import Outcome

NOTE = b"note "
VOID_NOTES = b"void notes\n"
# The start of the year 9000. Past 9999 there are no dates.
LATEST_TIME = 221_845_392_000

_TYPES = {field.name: get_args(field.type) or (field.type,) for field in fields(Record)}
_TYPES["finished_at"] = (float, int)
_TYPES["grants"] = (dict, type(None))
_AMOUNTS = (
    "prompt_tokens",
    "completion_tokens",
    "cached_tokens",
    "audio_ms",
    "cost",
    "usage",
    "count",
    "price",
)
_OUTCOMES = frozenset(Outcome.values)


class Place(NamedTuple):
    """The end of a line: its offset in the file, and its number."""

    offset: int = 0
    number: int = 0


class Line(NamedTuple):
    end: Place
    records: list[Record]
    notes: list[Record]
    voids_notes: bool
    # What is wrong with it, if anything is.
    damage: str


def record_line(record: Record) -> bytes:
    return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)


def note_line(record: Record) -> bytes:
    return NOTE + record_line(record)


def read_lines(data: bytes, start: Place) -> Iterator[Line]:
    """`data` is the part of a file that follows `start`, without the unused space."""
    offset = start.offset
    for number, text in enumerate(io.BytesIO(data), start.number + 1):
        offset += len(text)
        yield _read_line(text, Place(offset, number))


def standing_notes(data: bytes) -> list[Record]:
    """The notes that nothing in this whole file replaces."""
    notes: dict[str, Record] = {}
    for line in read_lines(data, Place()):
        if line.voids_notes:
            notes.clear()
        notes |= {note.id: note for note in line.notes}
        for record in line.records:
            notes.pop(record.id, None)
    return list(notes.values())


def _read_line(text: bytes, end: Place) -> Line:
    records: list[Record] = []
    notes: list[Record] = []
    # Zeros can cover line ends too, so there may be a whole record on either side of them.
    pieces = text.split(b"\0")
    damage = "part of it is zero bytes" if len(pieces) > 1 else ""
    for piece in filter(None, pieces):
        if piece == VOID_NOTES or piece.isspace():
            continue
        try:
            (notes if piece.startswith(NOTE) else records).append(_read_record(piece.removeprefix(NOTE)))
        except ValueError as error:
            damage = damage or str(error)
    return Line(end, records, notes, VOID_NOTES in pieces, damage)


def _read_record(text: bytes) -> Record:
    """Checks the values here, since the database's errors do not tell a bad one from an outage."""
    try:
        record = Record(**orjson.loads(text))
    except (orjson.JSONDecodeError, TypeError):
        raise ValueError("it is not a whole record") from None
    values = vars(record)
    wrong = [*_of_wrong_type(tuple(map(type, values.values())))] or [
        name for name in _AMOUNTS if (values[name] or 0) < 0
    ]
    if not wrong and not 0 <= record.finished_at < LATEST_TIME:
        wrong = ["finished_at"]
    if not wrong and record.outcome not in _OUTCOMES:
        wrong = ["outcome"]
    if not wrong and record.day and not _is_date(record.day):
        wrong = ["day"]
    if not wrong and record.grants and not all(isinstance(code, str) for code in record.grants.values()):
        wrong = ["grants"]
    if wrong:
        raise ValueError(f'its "{wrong[0]}" has an impossible value')
    return record


@lru_cache(maxsize=64)
def _is_date(text: str) -> bool:
    try:
        return date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False


@lru_cache(maxsize=64)
def _of_wrong_type(types: tuple[type, ...]) -> tuple[str, ...]:
    return tuple(name for name, found in zip(_TYPES, types, strict=True) if found not in _TYPES[name])
