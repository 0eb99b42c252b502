"""Parses a date or time from a request body, a query string or a command-line option."""

import re
from datetime import UTC, datetime

YEARS = range(1970, 9000)
FORMS = "a UTC date like 2026-10-01, or a time that ends in Z or its offset like 2026-10-01T08:00:00+02:00"

# An unescaped + in a query string arrives as a space. Offsets stop at 14 hours, as real ones do;
# PostgreSQL refuses much larger ones.
_TIME = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|(?P<sign>[-+ ])(?:0\d|1[0-4]):[0-5]\d))?", re.ASCII
)


def parse_time(text: str) -> datetime | None:
    """A date, or RFC 3339 in the offset that it gives. None for anything else, which could be misread."""
    text = text.strip().upper()
    if not (match := _TIME.fullmatch(text)):
        return None
    try:
        moment = datetime.fromisoformat(f"{text[:-6]}+{text[-5:]}" if match["sign"] == " " else text)
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC) if moment.year in YEARS else None
