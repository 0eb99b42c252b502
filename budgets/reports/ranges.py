"""Ranges of time, which include their start and exclude their end."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from django.core.exceptions import ValidationError

from budgets.periods import as_datetime, window_of
from llmflow.core.times import FORMS, YEARS, parse_time


class Range(NamedTuple):
    start: datetime
    end: datetime

    def whole(self, unit: str) -> "Range | None":
        """The part that is made of whole UTC hours, days or months, or None if there is none."""
        opening = window_of(unit, self.start.timestamp())
        first = opening.start if opening.start == self.start.timestamp() else opening.end
        last = window_of(unit, self.end.timestamp()).start
        return Range(as_datetime(first), as_datetime(last)) if first < last else None

    def days(self) -> Iterator["Range"]:
        """The range cut at each midnight, in the UTC offset of its start."""
        start = self.start
        while start < self.end:
            midnight = start.replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days=1)
            yield Range(start, min(midnight, self.end))
            start = midnight


def parse_range(start: str, end: str) -> Range:
    period = Range(_end_of_range(start, "from"), _end_of_range(end, "to"))
    if period.start >= period.end:
        raise ValidationError({"to": "The end of a range is excluded, so it must come after the start."})
    return period


def _end_of_range(text: str, field: str) -> datetime:
    if not (moment := parse_time(text)):
        raise ValidationError({field: f'Write "{field}" as {FORMS}, in {YEARS.start} or later.'})
    return moment
