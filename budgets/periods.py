"""Where hours, days, weeks and months start and end: in UTC for rollups, in the billing zone for budgets."""

from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple

from llmflow.core import config

HOUR = 3600
DAY = 24 * HOUR
WEEK = 7 * DAY
# Every zone's midnight falls on a quarter of a UTC hour.
QUARTER_HOUR = HOUR // 4


class Window(NamedTuple):
    """A stretch of Unix time. `end` is the start of the next."""

    start: int
    end: int


def window_of(unit: str, moment: float) -> Window:
    """The UTC hour, day, week or month that holds `moment`."""
    hour = int(moment // HOUR) * HOUR
    return Window(hour, hour + HOUR) if unit == "hour" else _window(unit, day_in(UTC, hour), UTC)


def local_window(unit: str, moment: float) -> Window:
    """The day, week or month of the billing zone that holds `moment`."""
    zone = billing_zone()
    return _window(unit, day_in(zone, moment), zone)


def local_day(moment: float) -> date:
    return day_in(billing_zone(), moment)


def day_in(zone: tzinfo, moment: float) -> date:
    return _day_of_quarter(zone, moment // QUARTER_HOUR)


def days_of(unit: str, day: date) -> tuple[date, date]:
    """The first day of the day, week or month that holds `day`, and of the next. A week starts on Monday."""
    if unit == "month":
        first = day.replace(day=1)
        return first, (first + timedelta(days=31)).replace(day=1)
    first = day - timedelta(days=day.weekday() if unit == "week" else 0)
    return first, first + timedelta(days={"day": 1, "week": 7}[unit])


def midnight(day: date, zone: tzinfo | None = None) -> int:
    """When the day begins, by default in the billing zone. Where clocks skip midnight, it is as they jump."""
    return int(datetime.combine(day, time(), zone or billing_zone()).timestamp())


def billing_zone() -> tzinfo:
    return config.current().billing.time_zone


@lru_cache(maxsize=256)
def _day_of_quarter(zone: tzinfo, quarter: float) -> date:
    return datetime.fromtimestamp(quarter * QUARTER_HOUR, zone).date()


@lru_cache(maxsize=256)
def _window(unit: str, day: date, zone: tzinfo) -> Window:
    first, following = days_of(unit, day)
    return Window(midnight(first, zone), midnight(following, zone))


def as_datetime(moment: float) -> datetime:
    return datetime.fromtimestamp(moment, UTC)


def as_text(moment: float) -> str:
    return f"{as_datetime(moment):%Y-%m-%dT%H:%M:%SZ}"
