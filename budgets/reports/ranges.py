"""Half-open UTC ranges."""

import re
from datetime import UTC, datetime
from typing import NamedTuple

from django.core.exceptions import ValidationError

# An unescaped + in a query string arrives as a space.
_MOMENT = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|(?P<sign>[-+ ])\d\d:\d\d))?", re.ASCII
)


class Range(NamedTuple):
    start: datetime
    end: datetime

    def whole(self, span: int) -> "Range | None":
        """The part that is made of whole hours or days."""
        first, last = -(-self.start.timestamp() // span) * span, self.end.timestamp() // span * span
        return (
            Range(datetime.fromtimestamp(first, UTC), datetime.fromtimestamp(last, UTC))
            if first < last
            else None
        )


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
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        forms = "2026-10-01 (UTC) or 2026-10-01T08:00:00+02:00"
        raise ValidationError({field: f'Write "{field}" as {forms}.'}) from None
