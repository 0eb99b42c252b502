"""Reads a list of people as it is pasted from a mail, a document or a spreadsheet."""

import re
import unicodedata

from django.core.exceptions import ValidationError

from accounts.models import User
from accounts.models.user_names import JOINERS, RULE, is_user_name
from llmflow.core.spelling import fold, lower_case

MAX_NAMES = 500
HEADINGS = {"name", "names", "user", "users", "username", "login", "email", "e-mail", "mail", "email address"}

_QUOTES = "\"'\u2018\u2019\u201c\u201d"
# Persian and the Indic scripts need a joiner inside a word. Anywhere else, one has been copied along.
_STRAY_JOINER = re.compile(rf"(?<![^\x00-\x7f])[{JOINERS}]+")
_COMMA = re.compile("[,\u060c\u3001\uff0c]")
_BULLET = re.compile(r"\A(?:[-*\u2022]|\d+[.)])\s+")


def names_in(text: str) -> list[str]:
    """The names in order, each once whatever its case. A `ValidationError` lists any invalid ones."""
    # Copying from a page or a workbook brings byte-order marks and zero-width spaces along.
    visible = "".join(letter for letter in text if unicodedata.category(letter) != "Cf" or letter in JOINERS)
    visible = _STRAY_JOINER.sub("", visible)
    entries = [
        entry for part in re.split(r"[;\t\r\n\u061b\uff1b]", visible) for entry in _entries(part) if entry
    ]
    if len(entries) > 1 and entries[0].lower() in HEADINGS:
        del entries[0]
    names: dict[str, str] = {}
    for entry in entries:
        names.setdefault(lower_case(entry), entry)
    if not 0 < len(names) <= MAX_NAMES:
        raise ValidationError(f"Give from 1 to {MAX_NAMES} names at a time.")
    if wrong := [name for name in names.values() if not is_user_name(name)]:
        raise ValidationError(f"{listed(wrong)} cannot be used. A name is a login or an address: {RULE}.")
    if full_names := _unknown_with_spaces(list(names.values())):
        raise ValidationError(
            f"{listed(full_names)} cannot be used. A name is a login or an address, and not a full name. "
            "If a login does have a space, create that person first."
        )
    return list(names.values())


def listed(names: list[str], most: int = 5) -> str:
    shown = ", ".join(f"\u201c{name[:60]}\u201d" for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def _entries(part: str) -> list[str]:
    if "<" not in part:
        return [word for entry in _COMMA.split(part) for word in _words(entry)]
    # As a mail program writes them: `Surname, Given <address>`. Only the addresses count.
    pieces = re.split(r"<([^<>]*)>", part)
    if len(pieces) == 1:
        return [part.strip()]
    entries = []
    for before, address in zip(pieces[::2], pieces[1::2], strict=False):
        bare = [entry for entry in before.split(",")[:-1] if "@" in entry]
        entries += [word for entry in (*bare, address) for word in _words(entry)]
    return entries + [word for entry in pieces[-1].split(",") for word in _words(entry)]


def _words(entry: str) -> list[str]:
    """Splits at spaces only between addresses, so that a full name is not read as two people."""
    entry = _BULLET.sub("", entry.strip()).strip(_QUOTES).strip().removeprefix("mailto:")
    return entry.split() if all("@" in word for word in entry.split()) else [entry]


def _unknown_with_spaces(names: list[str]) -> list[str]:
    spaced = [name for name in names if " " in fold(name)]
    known = {fold(user.name) for user in User.objects.named_any(spaced)}
    return [name for name in spaced if fold(name) not in known]
