"""Where a range's usage is read from: the coarsest rollups that fit, and records for the ragged ends."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import Count, Q, QuerySet, Sum

from accounts.actor import Actor
from budgets.ledger.retention import horizon
from budgets.models import Outcome, Rollup, Span, TeamRollup, UsageRecord
from budgets.models.usage import TEAM_DIMENSIONS, readable_by
from budgets.periods import HOUR, as_text
from budgets.reports.ranges import Range

# No place's midnight is further from UTC's.
MAX_UTC_OFFSET = timedelta(hours=14)

_COUNTED = {
    "requests": ~Q(outcome=Outcome.REFUSED),
    "refused_requests": Q(outcome=Outcome.REFUSED),
    "failed_requests": Q(outcome__in=[Outcome.FAILED, Outcome.PARTIAL]),
    "estimated_requests": Q(estimated=True),
}


def sums(
    actor: Actor, period: Range, columns: Sequence[str], measures: Sequence[str], where: Mapping[str, Any]
) -> Iterator[tuple[Any, ...]]:
    """Rows of the columns and then the measures. One group may come in several rows, to be added up."""
    for rollups, records in _tables(actor, {*columns, *where}):
        queries = []
        for sign, span, part in _signed_parts(period):
            if span:
                rows = rollups.filter(span=span, start__gte=part.start, start__lt=part.end)
            else:
                rows = records.filter(finished_at__gte=part.start, finished_at__lt=part.end)
            totals = {f"sum_{name}": _total(name, of_records=not span) * sign for name in measures}
            queries.append(rows.filter(**where).values_list(*columns).annotate(**totals).order_by())
        # One statement, so that what is taken off a month is from the same instant as the month.
        if queries:
            yield from queries[0].union(*queries[1:], all=True).iterator()


def rollups_for(actor: Actor, columns: Collection[str]) -> list[QuerySet[Any]]:
    """Rollups that have these columns, and between them hold what the actor may see, once."""
    return [rollups for rollups, _ in _tables(actor, columns)]


def require_records(parts: Sequence[Range]) -> None:
    """Refuses to cut an hour whose records are gone, rather than give too low a sum."""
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


def _tables(actor: Actor, columns: Collection[str]) -> Iterator[tuple[QuerySet[Any], QuerySet[Any]]]:
    """Rollups, each with the records that stand behind it."""
    records = UsageRecord.objects.all()
    if not set(columns).issubset(TEAM_DIMENSIONS):
        yield Rollup.objects.visible_to(actor), records.visible_to(actor)
    elif actor.sees_everything:
        yield TeamRollup.objects.all(), records
    else:
        readable = readable_by(actor)
        yield TeamRollup.objects.filter(readable), records.filter(readable)
        if actor.user:
            own = Q(user_id=actor.user.pk) & ~readable
            yield Rollup.objects.filter(own), records.filter(own)


def _signed_parts(period: Range) -> Iterator[tuple[int, Span | None, Range]]:
    """A month that lacks only some hours, as a local one does, is far fewer rows whole than by the day."""
    start, end = period
    if months := Range(start - MAX_UTC_OFFSET, end + MAX_UTC_OFFSET).whole(Span.MONTH):
        start, end = min(start, months.start), max(end, months.end)
    for sign, part in (
        (1, Range(start, end)),
        (-1, Range(start, period.start)),
        (-1, Range(period.end, end)),
    ):
        for span, piece in _parts(part, list(Span)):
            yield sign, span, piece


def _parts(period: Range, spans: Sequence[Span]) -> Iterator[tuple[Span | None, Range]]:
    if period.start >= period.end:
        return
    if not spans:
        yield None, period
    elif whole := period.whole(spans[0]):
        yield spans[0], whole
        yield from _parts(Range(period.start, whole.start), spans[1:])
        yield from _parts(Range(whole.end, period.end), spans[1:])
    else:
        yield from _parts(period, spans[1:])


def _total(measure: str, *, of_records: bool) -> Count | Sum:
    return (
        Count("pk", filter=_COUNTED[measure])
        if of_records and measure in _COUNTED
        else Sum(measure, default=0)
    )
