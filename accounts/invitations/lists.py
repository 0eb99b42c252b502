"""Reads a list of people as it is pasted from a mail, a document or a spreadsheet, or saved as CSV."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from django.core.exceptions import ValidationError

from accounts.models.user_names import JOINERS
from llmflow.core.spelling import fold, lower_case

MAX_PEOPLE = 500
MAX_CHARACTERS = 500_000
# Titles and other lines that name nobody count too.
MAX_ENTRIES = 4 * MAX_PEOPLE
MAX_LINES = 20_000
# How far down a header is looked for.
MAX_TITLE_LINES = 12
MAX_SOURCE_SHOWN = 120

_ADDRESS_HEADING = re.compile(
    r"(?:e ?)?mails?(?: ?(?:address(?:es)?|adresse|id))?|address(?:es)?|courriel|correo(?: electr.nico)?"
)
_LOGIN_HEADING = re.compile(r"users?|user ?(?:names?|id)|logins?(?: id)?|net ?id|uid|accounts?")
_OTHER_HEADING = re.compile(r"(?:(?:first|last|full|given|family) ?|sur)?names?|first|last")
_MAIL_HEADER = re.compile(r"\A\s*(?:to|cc|bcc)\s*:", re.IGNORECASE)
_SENDER = re.compile(r"\s*(?:from|reply-to|sender)\s*:", re.IGNORECASE)
_BULLET = re.compile(r"\A\s*(?:[-*\u2022]|\d+[.)])\s+")
# Persian and the Indic scripts need a joiner inside a word. Anywhere else, one has been copied along.
_STRAY_JOINER = re.compile(rf"(?<![^\x00-\x7f])[{JOINERS}]+")
# Outlook repeats an address as a link straight after it.
_REPEATED_AS_LINK = re.compile(r"(?<=\w)<mailto:[^<>]*>")
_PUNCTUATION = str.maketrans("\u060c\u3001\uff0c\u061b\uff1b\u2018\u2019\u201c\u201d", ",,,;;''\"\"")
_WORD = re.compile(r'[^\s<>()\[\]"]+')
_DELIMITERS = "\t;,|"


class Entry(NamedTuple):
    line: int
    # An address or a login. Empty for text that was not understood.
    name: str
    # What it was read from, so that a preview can show it.
    source: str


def read_list(text: str) -> list[Entry]:
    """Each person once, whatever the case. Nothing is dropped unseen but headings and empty rows."""
    if len(text) > MAX_CHARACTERS:
        raise ValidationError(f"The list is longer than {MAX_CHARACTERS:,} characters. Send it in parts.")
    if "\0" in text:
        raise ValidationError("This is not UTF-8 text. Save the sheet as CSV UTF-8, or paste its columns.")
    # Copying from a page or a workbook brings byte-order marks and zero-width spaces along.
    visible = "".join(letter for letter in text if unicodedata.category(letter) != "Cf" or letter in JOINERS)
    visible = _REPEATED_AS_LINK.sub("", _STRAY_JOINER.sub("", visible)).translate(_PUNCTUATION)
    if len(lines := visible.splitlines()) > MAX_LINES:
        raise ValidationError(f"The list has more than {MAX_LINES:,} lines. Send it in parts.")
    entries: dict[object, Entry] = {}
    for entry in _entries(lines):
        source = " ".join(entry.source.split())[:MAX_SOURCE_SHOWN]
        entries.setdefault(lower_case(entry.name) or entry, entry._replace(source=source))
        if len(entries) > MAX_ENTRIES:
            break
    people = sum(bool(entry.name) for entry in entries.values())
    if people > MAX_PEOPLE or len(entries) > MAX_ENTRIES:
        raise ValidationError(f"Give {MAX_PEOPLE} people at a time at most.")
    if not people:
        raise ValidationError("No address or login was found in the list.")
    return list(entries.values())


def _entries(lines: list[str]) -> Iterator[Entry]:
    filled = [(number, line) for number, line in enumerate(lines, 1) if _has_text(line)]
    for number, line in filled[:MAX_TITLE_LINES]:
        if delimiter := _delimiter_of_header(line):
            titles = [(above, title) for above, title in filled if above < number]
            # A title may hold the teacher's address. One that stands alone is part of the list.
            for above, title in titles:
                is_listed = "@" in title and bool(_WORD.fullmatch(title.strip()))
                yield from _in_row(above, title if is_listed else "", title)
            yield from _under_header(lines, number, delimiter)
            return
    is_table = _is_table([line for _, line in filled])
    for number, line in filled:
        if _SENDER.match(line):
            yield Entry(number, "", line)
        elif is_table:
            yield from _in_row(number, line, line)
        else:
            has_addresses = "@" in line or _MAIL_HEADER.match(line)
            for entry in _in_running_text(number, _BULLET.sub("", _MAIL_HEADER.sub("", line))):
                # Beside addresses, "Ada" is part of someone's name, and another person may have that login.
                is_a_name = has_addresses and "@" not in entry.name and entry.name.istitle()
                yield entry._replace(name="") if is_a_name else entry


def _delimiter_of_header(line: str) -> str | None:
    if "@" in line or _MAIL_HEADER.match(line):
        return None
    delimiter = max(_DELIMITERS, key=line.count)
    cells = [_plain(cell) for cell in line.split(delimiter)]
    if any(_ADDRESS_HEADING.fullmatch(cell) for cell in cells):
        return delimiter
    # Other words about mail could be a title's, unless other headings stand beside them.
    has_several = sum(map(bool, cells)) > 1
    if has_several and any(re.search(r"\be ?mail\b", cell) for cell in cells):
        return delimiter
    named = [cell for cell in cells if _LOGIN_HEADING.fullmatch(cell) or _OTHER_HEADING.fullmatch(cell)]
    return delimiter if named else None


def _under_header(lines: list[str], number: int, delimiter: str) -> Iterator[Entry]:
    reader = csv.reader(io.StringIO("\n".join(lines[number - 1 :])), delimiter=delimiter, strict=False)
    try:
        header, *rows = [(number + reader.line_num - 1, cells) for cells in reader]
    except csv.Error as error:
        raise ValidationError(f"Line {number + reader.line_num - 1} cannot be read: {error}.") from None
    rows = [(line, cells) for line, cells in rows if _has_text("".join(cells)) and cells != header[1]]
    if open_quote := next((line for line, cells in rows if any(map(_swallows_rows, cells))), None):
        raise ValidationError(f"A quotation mark before line {open_quote} is not closed. Remove it.")
    if not rows:
        return
    column = _column_of_people(header[1], [cells for _, cells in rows])
    holds_addresses = any("@" in cells[column] for _, cells in rows if len(cells) > column)
    for line, cells in rows:
        source = " ".join(cells)
        if len(header[1]) == 1:
            yield from _in_running_text(line, source)
        elif len(cells) <= column or (len(cells) != len(header[1]) and source.count("@") == 1):
            yield from _in_row(line, source, source)
        elif holds_addresses:
            yield from _in_row(line, cells[column], source)
        else:
            yield Entry(line, _bare(cells[column]), source)


def _swallows_rows(cell: str) -> bool:
    return "@" in cell.partition("\n")[2]


def _column_of_people(header: list[str], rows: list[list[str]]) -> int:
    """The one that holds addresses or, with none, the one that is headed as logins."""
    places, headings = range(len(header)), [_plain(cell) for cell in header]
    with_addresses = [at for at in places if any("@" in "".join(row[at : at + 1]) for row in rows)]
    if len(with_addresses) > 1:
        plain = [at for at in with_addresses if _ADDRESS_HEADING.fullmatch(headings[at])]
        about_mail = [at for at in with_addresses if "mail" in headings[at]]
        if len(chosen := plain or about_mail) != 1:
            names = " and ".join(f"\u201c{header[at].strip()[:40]}\u201d" for at in with_addresses[:5])
            raise ValidationError(
                f"The columns {names} hold addresses. Head the one to use \u201cEmail\u201d."
            )
        return chosen[0]
    found = with_addresses or [at for at in places if _LOGIN_HEADING.fullmatch(headings[at])]
    if not found and sum(map(bool, headings)) > 1:
        raise ValidationError("No column holds addresses, and none is headed \u201cLogin\u201d.")
    return found[0] if found else next(at for at in places if headings[at])


def _is_table(lines: list[str]) -> bool:
    """Whether lines without a header are rows, in which all but the address describes the person."""
    rows = [[cell for cell in re.split(f"[{_DELIMITERS}]", line) if _has_text(cell)] for line in lines]
    if not any("@" in line for line in lines):
        if sum(len(row) > 1 and "\t" in line for row, line in zip(rows, lines, strict=True)) > 1:
            raise ValidationError("No column holds addresses. Head the logins' column \u201cLogin\u201d.")
        return False
    mixed = [
        sum("@" in cell for cell in row)
        for row, line in zip(rows, lines, strict=True)
        if "@" in line and ("<" not in line or "\t" in line) and not all("@" in cell for cell in row)
    ]
    if sum(addresses > 1 for addresses in mixed) > 1:
        raise ValidationError("Two columns hold addresses. Head the one to use \u201cEmail\u201d.")
    return len(mixed) > 1 or (len(mixed) == 1 and any("\t" in line and "@" in line for line in lines))


def _in_row(number: int, text: str, source: str) -> list[Entry]:
    names = _addresses(re.sub(f"[{_DELIMITERS}]", " ", text))
    return [Entry(number, name, source) for name in names or [""]]


def _in_running_text(number: int, line: str) -> Iterator[Entry]:
    for part in _split(line, ";\t|"):
        pieces = _split(part, ",")
        for place, piece in enumerate(pieces):
            if place + 1 < len(pieces) and _is_surname(piece, pieces[place + 1]):
                pieces[place + 1] = f"{piece}, {pieces[place + 1]}"
            elif "@" in piece:
                yield from (Entry(number, name, piece) for name in _addresses(piece) or [""])
            else:
                yield Entry(number, _bare(piece), piece)


def _split(text: str, delimiters: str) -> list[str]:
    """A quoted name before an address keeps its commas."""
    pieces = re.findall(rf'(?:"[^"<]*"(?=\s*<)|[^{delimiters}])+', text)
    return [piece.strip() for piece in pieces if _has_text(piece)]


def _is_surname(piece: str, following: str) -> bool:
    """As in `Surname, Given <address>`. One word in lower case is a login."""
    is_named = "<" in following and not following.startswith(("<", '"'))
    return is_named and "@" not in piece and (" " in piece or not piece.islower())


def _addresses(text: str) -> list[str]:
    """Before an address in angle brackets, even another address is only its owner's name."""
    found = []
    for before, inside in re.findall(r"([^<]*)(?:<([^<>]*)>?)?", text):
        found += [_bare(inside)] if "@" in inside else [_bare(word) for word in _WORD.findall(before)]
    return [name for name in found if "@" in name]


def _bare(text: str) -> str:
    text = re.sub(r"\A(?:mailto|smtp):", "", text.strip().strip("\"'").strip(), flags=re.IGNORECASE)
    return text.rstrip(".:'") if "@" in text else text


def _plain(heading: str) -> str:
    return " ".join(re.sub(r"[\W_]", " ", fold(heading)).split())


def _has_text(text: str) -> bool:
    return any(letter.isalnum() for letter in text)
