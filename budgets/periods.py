"""Where each UTC hour, day, week and month starts and ends, in Unix time."""

from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

HOUR = 3600
DAY = 24 * HOUR
WEEK = 7 * DAY


class Window(NamedTuple):
    """One hour, day, week or month of the calendar. `end` is the start of the next."""

    start: int
    end: int


def window_of(unit: str, moment: float) -> Window:
    """The hour, day, week or month that holds `moment`. A week starts on Monday."""
    return _window(unit, int(moment // HOUR) * HOUR)


@lru_cache(maxsize=256)
def _window(unit: str, hour: int) -> Window:
    if unit == "month":
        first = as_datetime(hour).replace(day=1, hour=0)
        following = (first + timedelta(days=31)).replace(day=1)
        return Window(int(first.timestamp()), int(following.timestamp()))
    length = {"hour": HOUR, "day": DAY, "week": WEEK}[unit]
    # Unix time began on a Thursday.
    start = hour - (hour + 3 * DAY) % length
    return Window(start, start + length)


def as_datetime(moment: float) -> datetime:
    return datetime.fromtimestamp(moment, UTC)


def as_text(moment: float) -> str:
    return f"{as_datetime(moment):%Y-%m-%dT%H:%M:%SZ}"
