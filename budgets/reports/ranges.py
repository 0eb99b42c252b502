"""What a report covers: a range of time, or local days. The start is included, and the end not."""

import re
from collections.abc import Iterator
from datetime import date, datetime, timedelta, timezone
from typing import NamedTuple

from django.core.exceptions import ValidationError
from django.utils.timezone import now

from budgets.periods import as_datetime, billing_zone, days_of, local_day, midnight, window_of
from llmflow.core.times import YEARS, parse_time

_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_FORMS = "a date like 2026-10-01, or a time that ends in Z or its offset like 2026-10-01T08:00:00+02:00"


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
            following = start.replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days=1)
            yield Range(start, min(following, self.end))
            start = following

    def in_time(self) -> "Range":
        return self

    def in_days(self) -> "Days":
        """The local days that begin within the range."""
        start, end = (moment.astimezone(billing_zone()) - timedelta.resolution for moment in self)
        return Days(start.date() + timedelta(days=1), end.date() + timedelta(days=1))


class Days(NamedTuple):
    """Selects usage by the day that it was recorded with, which no later change of the zone moves."""

    start: date
    end: date

    @classmethod
    def through(cls, first: date, last: date) -> "Days":
        return cls(first, last + timedelta(days=1))

    @classmethod
    def month_of(cls, day: date) -> "Days":
        return cls(*days_of("month", day))

    def days(self) -> Iterator["Days"]:
        for number in range((self.end - self.start).days):
            day = self.start + timedelta(days=number)
            yield Days.through(day, day)

    def in_time(self) -> Range:
        """In the zone that is set now."""
        return Range(_start_of(self.start), _start_of(self.end))

    def in_days(self) -> "Days":
        return self


Period = Range | Days


def today() -> date:
    return local_day(now().timestamp())


def parse_range(start: str, end: str) -> Period:
    """Two dates are local days. Beside a time, a date is its midnight in the billing zone."""
    first, following = _end_of_range(start, "from"), _end_of_range(end, "to")
    if first >= following:
        raise ValidationError({"to": "The end of a range is excluded, so it must come after the start."})
    if _DATE.fullmatch(start.strip()) and _DATE.fullmatch(end.strip()):
        return Days(first.date(), following.date())
    return Range(first, following)


def parse_month(text: str) -> Days:
    if not (first := parse_time(f"{text.strip()}-01")):
        raise ValidationError({"month": f"Write the month like 2026-10, in {YEARS.start} or later."})
    return Days.month_of(first.date())


def _end_of_range(text: str, field: str) -> datetime:
    if not (moment := parse_time(text)):
        raise ValidationError({field: f'Write "{field}" as {_FORMS}, in {YEARS.start} or later.'})
    return _start_of(moment.date()) if _DATE.fullmatch(text.strip()) else moment


def _start_of(day: date) -> datetime:
    """With a fixed offset, as every time in a `Range` has."""
    local = datetime.fromtimestamp(midnight(day), billing_zone())
    return local.astimezone(timezone(local.utcoffset() or timedelta()))
