"""Half-open ranges of time."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from django.core.exceptions import ValidationError

from budgets.periods import as_datetime, window_of

YEARS = range(1970, 9000)

# An unescaped + in a query string arrives as a space. PostgreSQL refuses offsets that no place has.
_MOMENT = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|(?P<sign>[-+ ])(?:0\d|1[0-4]):[0-5]\d))?", re.ASCII
)


class Range(NamedTuple):
    start: datetime
    end: datetime

    def whole(self, unit: str) -> "Range | None":
        """The part that is made of whole UTC hours, days or months."""
        opening = window_of(unit, self.start.timestamp())
        first = opening.start if opening.start == self.start.timestamp() else opening.end
        last = window_of(unit, self.end.timestamp()).start
        return Range(as_datetime(first), as_datetime(last)) if first < last else None

    def days(self) -> Iterator["Range"]:
        """Cut at each midnight, in the offset that the start was given in."""
        start = self.start
        while start < self.end:
            midnight = start.replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days=1)
            yield Range(start, min(midnight, self.end))
            start = midnight


def parse_range(start: str, end: str) -> Range:
    period = Range(parse_moment(start, "from"), parse_moment(end, "to"))
    if period.start >= period.end:
        raise ValidationError({"to": "The end of a range is excluded, so it must come after the start."})
    return period


def parse_moment(text: str, field: str) -> datetime:
    text = text.strip().upper()
    try:
        if not (match := _MOMENT.fullmatch(text)):
            raise ValueError
        moment = datetime.fromisoformat(f"{text[:-6]}+{text[-5:]}" if match["sign"] == " " else text)
        if moment.year not in YEARS:
            raise ValueError
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        forms = "2026-10-01 (UTC) or 2026-10-01T08:00:00+02:00"
        raise ValidationError({field: f'Write "{field}" as {forms}.'}) from None
