"""When two spellings are one name. Python decides it, since SQLite and PostgreSQL disagree beyond ASCII."""

import re
import unicodedata

# Unicode's default ignorable code points: joiners, variation selectors, fillers and the like.
_INVISIBLE = re.compile(
    "[\u00ad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f"
    "\u3164\ufe00-\ufe0f\ufeff\uffa0\U000e0000-\U000e0fff]"
)
# Keyboards and word processors type these for an apostrophe.
_APOSTROPHES = str.maketrans("\u2018\u2019\u02bc", "'''")


def fold(name: str) -> str:
    """The form in which names are found and kept unique.

    It ignores case, width, invisible characters, runs of spaces and how an accent is encoded. That is
    too loose for proof: `straße` and `strasse` fold alike, and are two mailboxes. See `are_alike`.
    """
    plain = unicodedata.normalize("NFKD", _INVISIBLE.sub("", name)).casefold()
    # The Turkish capital İ folds to an i with a second dot.
    plain = unicodedata.normalize("NFKC", plain.replace("i\u0307", "i")).translate(_APOSTROPHES)
    return " ".join(plain.split())


def are_alike(first: str, second: str) -> bool:
    """Whether they differ in nothing but case and how their accents are encoded."""
    return lower_case(first) == lower_case(second)


def lower_case(text: str) -> str:
    """Composed, and in lower case. Text with a letter that would pass for another is left as it is."""
    return text if _has_a_double(text) else unicodedata.normalize("NFC", text.lower())


def composed(text: str) -> str:
    """With each accent encoded in the usual way (NFC), unless that would make one letter another."""
    return text if _has_a_double(text) else unicodedata.normalize("NFC", text)


def search_pattern(word: str) -> str:
    """A regular expression, for either database, that finds the word in any case and encoding of accents."""
    pattern = ""
    for letter in unicodedata.normalize("NFC", word):
        cases = {letter, letter.lower(), letter.upper(), letter.upper().lower(), fold(letter) or letter}
        if "\N{GREEK SMALL LETTER SIGMA}" in cases:
            cases.add("\N{GREEK SMALL LETTER FINAL SIGMA}")
        forms = cases | {unicodedata.normalize(form, case) for form in ("NFC", "NFD") for case in cases}
        pattern += f"(?:{'|'.join(map(re.escape, sorted(forms)))})"
    return pattern


def _has_a_double(text: str) -> bool:
    """The Kelvin sign is one: both lower case and NFC turn it into the letter K."""
    return not text.isascii() and any(
        letter != (usual := unicodedata.normalize("NFC", letter)) and len(usual) == 1 for letter in text
    )
