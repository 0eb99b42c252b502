"""Sums usage over a range: from the coarsest rollups that fit, and from records for the ragged ends."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import add
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import Count, Q, QuerySet, Sum

from accounts.actor import Actor
from budgets.models import Outcome, Rollup, UsageRecord
from budgets.money import gpu_hours
from budgets.reports.ranges import Range

# What a report can be grouped by, and the column that holds it.
GROUPS = {name: name for name in ("org", "team", "project", "key", "model", "pool")} | {"tag": "tags"}
MEASURES = (
    "requests",
    "prompt_tokens",
    "completion_tokens",
    "cached_tokens",
    "gpu_hours",
    "estimated_requests",
)

_TOKENS_AND_COST = [
    Sum(name, default=0) for name in ("prompt_tokens", "completion_tokens", "cached_tokens", "cost")
]
_FROM_ROLLUPS = [Sum("requests"), *_TOKENS_AND_COST, Sum("estimated_requests")]
_FROM_RECORDS = [Count("pk"), *_TOKENS_AND_COST, Count("pk", filter=Q(estimated=True))]


@dataclass(frozen=True)
class Report:
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


def parse_groups(text: str) -> list[str]:
    groups = list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))
    if not groups or set(groups) - set(GROUPS):
        raise ValidationError({"group_by": f"Group by one or more of {', '.join(GROUPS)}."})
    return groups


def report(actor: Actor, period: Range, groups: Sequence[str]) -> Report:
    totals: dict[tuple[str, ...], Sequence[int]] = defaultdict(lambda: (0,) * len(MEASURES))
    for source, sums in _sources(actor, period, [Rollup.Span.DAY, Rollup.Span.HOUR]):
        aliased = {f"sum_{place}": expression for place, expression in enumerate(sums)}
        for row in source.values_list(*(GROUPS[name] for name in groups)).annotate(**aliased).order_by():
            for key in _keys(groups, row[: len(groups)]):
                totals[key] = tuple(map(add, totals[key], map(int, row[len(groups) :])))
    rows = [
        (*key, *counts, gpu_hours(cost), estimated)
        for key, (*counts, cost, estimated) in sorted(totals.items())
    ]
    return Report([*groups, *MEASURES], rows)


def _sources(
    actor: Actor, period: Range, spans: list[Rollup.Span]
) -> Iterator[tuple[QuerySet[Any], Sequence[Any]]]:
    if period.start >= period.end:
        return
    if not spans:
        records = UsageRecord.objects.visible_to(actor).exclude(outcome=Outcome.REFUSED)
        yield records.filter(finished_at__gte=period.start, finished_at__lt=period.end), _FROM_RECORDS
    elif whole := period.whole(spans[0]):
        rollups = Rollup.objects.visible_to(actor).filter(span=spans[0], requests__gt=0)
        yield rollups.filter(start__gte=whole.start, start__lt=whole.end), _FROM_ROLLUPS
        yield from _sources(actor, Range(period.start, whole.start), spans[1:])
        yield from _sources(actor, Range(whole.end, period.end), spans[1:])
    else:
        yield from _sources(actor, period, spans[1:])


def _keys(groups: Sequence[str], values: tuple[str, ...]) -> list[tuple[str, ...]]:
    """A request with several tags counts once under each."""
    if "tag" not in groups:
        return [values]
    place = groups.index("tag")
    return [(*values[:place], tag, *values[place + 1 :]) for tag in values[place].split(",")]
