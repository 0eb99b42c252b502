"""Where usage is read from: which tables, and which of their rows cover a range of time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, timedelta
from typing import Any, NamedTuple, Self

from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet

from accounts.actor import Actor
from accounts.models import Names
from budgets.ledger.retention import horizon
from budgets.models import Rollup, Span, TeamRollup, UsageRecord
from budgets.models.usage import TEAM_DIMENSIONS, readable_by
from budgets.periods import HOUR, as_datetime, as_text, midnight
from budgets.reports.ranges import Days, Period, Range, today

# The furthest that any time zone is from UTC.
MAX_UTC_OFFSET = timedelta(hours=14)


@dataclass(frozen=True)
class Selection:
    """The usage that a report covers, of all that the actor may see."""

    actor: Actor
    period: Period
    # Lookups on the ledger's columns, such as `team="nlp"` or `user_id__in=[7]`.
    where: Mapping[str, Any] = field(default_factory=dict)
    names: Names = field(default_factory=Names.load)

    def narrowed(self, lookups: Mapping[str, Any]) -> Self:
        return replace(self, where={**self.where, **lookups})

    def during(self, period: Period) -> Self:
        return replace(self, period=period)


class Part(NamedTuple):
    """A piece of a range, read from the rollups of one span or, without a span, from single records."""

    span: Span | None
    period: Period
    # -1 for a part that is subtracted.
    sign: int = 1

    @property
    def condition(self) -> Q:
        start, end = self.period
        if isinstance(self.period, Days):
            # The index is by `start`, which is that of a UTC span that overlaps the local one.
            before = timedelta(days=31 if self.span == Span.MONTH else 1)
            first, last = (as_datetime(midnight(day, UTC)) for day in (start - before, end))
            return Q(span=self.span, start__range=(first, last + MAX_UTC_OFFSET), day__gte=start, day__lt=end)
        if self.span:
            return Q(span=self.span, start__gte=start, start__lt=end)
        return Q(finished_at__gte=start, finished_at__lt=end)


def require_records(parts: Sequence[Range]) -> None:
    """Part of an hour is summed from its records. If those are deleted, refuse rather than sum too little."""
    if not (kept_from := horizon()):
        return
    for part in parts:
        for edge in part:
            if edge < kept_from and edge.timestamp() % HOUR:
                message = (
                    f"Single requests are kept from {as_text(kept_from.timestamp())}. "
                    "Before that, ranges and days must start and end on a whole UTC hour."
                )
                raise ValidationError({"to" if edge == parts[-1].end else "from": message})


def tables_for(
    actor: Actor, columns: Collection[str], names: Names
) -> Iterator[tuple[QuerySet[Any], QuerySet[Any]]]:
    """Pairs of rollups and records with these columns, which together hold what the actor may see, once.

    `TeamRollup` is far smaller than `Rollup`, so it is used wherever keys and people are not needed.
    """
    records, needs_keys = UsageRecord.objects.all(), not set(columns).issubset(TEAM_DIMENSIONS)
    rollups = (Rollup if needs_keys else TeamRollup).objects.all()
    if actor.sees_everything:
        yield rollups, records
    elif needs_keys and actor.readable_orgs:
        # An organisation has many rows, which the database can rank only if they are in one query.
        yield Rollup.objects.visible_to(actor, names), records.visible_to(actor, names)
    else:
        # Asked for both at once, the database would use neither the index by team nor that by person.
        readable = readable_by(actor, names)
        if actor.readable_orgs or actor.readable_teams or not actor.user:
            yield rollups.filter(readable), records.filter(readable)
        if actor.user:
            own = Q(user_id=actor.user.pk) & ~readable
            yield Rollup.objects.filter(own), records.filter(own)


def parts_of(period: Period) -> Iterator[Part]:
    """Parts that add up to the range, with the coarsest rollups that fit.

    A month in another time zone is read as the UTC month, plus and minus some hours at its ends. That is far
    fewer rows than its days.
    """
    if isinstance(period, Days):
        yield from _parts_of_days(period)
        return
    start, end = period
    if months := Range(start - MAX_UTC_OFFSET, end + MAX_UTC_OFFSET).whole(Span.MONTH):
        start, end = min(start, months.start), max(end, months.end)
    for sign, part in (
        (1, Range(start, end)),
        (-1, Range(start, period.start)),
        (-1, Range(period.end, end)),
    ):
        for span, piece in _split(part, list(Span)):
            yield Part(span, piece, sign)


def _whole_parts_of(days: Days) -> Iterator[Part]:
    """The whole months, and the days that are left in each other month. None is subtracted."""
    first = min(Days.month_of(days.start - timedelta(days=1)).end, days.end)
    last = max(Days.month_of(days.end).start, first)
    for span, start, end in (
        (Span.DAY, days.start, first),
        (Span.MONTH, first, last),
        (Span.DAY, last, days.end),
    ):
        if start < end:
            yield Part(span, Days(start, end))


def _parts_of_days(days: Days) -> Iterator[Part]:
    """Most of a month is read as the month less its other days. Those yet to come cost nothing to read."""
    for part in _whole_parts_of(days):
        wanted = part.period.in_days()
        month = Days.month_of(wanted.start)
        past_others = (wanted.start - month.start).days + max(0, (min(month.end, today()) - wanted.end).days)
        if part.span == Span.MONTH or past_others >= (wanted.end - wanted.start).days:
            yield part
        else:
            others = (Days(month.start, wanted.start), Days(wanted.end, month.end))
            yield Part(Span.MONTH, month)
            yield from (Part(Span.DAY, other, -1) for other in others if other.start < other.end)


def _split(period: Range, spans: Sequence[Span]) -> Iterator[tuple[Span | None, Range]]:
    if period.start >= period.end:
        return
    if not spans:
        yield None, period
    elif whole := period.whole(spans[0]):
        yield spans[0], whole
        yield from _split(Range(period.start, whole.start), spans[1:])
        yield from _split(Range(whole.end, period.end), spans[1:])
    else:
        yield from _split(period, spans[1:])
