"""Sums usage over a range, by any grouping."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from operator import add
from typing import Any

from django.core.exceptions import ValidationError

from accounts.actor import Actor
from accounts.models import User
from budgets.money import gpu_hours
from budgets.reports import sources
from budgets.reports.ranges import Range

# What a report can be grouped by, and the column that holds it. A day is a range of its own.
_COLUMNS = {name: name for name in ("org", "team", "project", "key", "model", "pool")}
_COLUMNS |= {"tag": "tags", "user": "user_id"}
GROUPS = (*_COLUMNS, "day")
_SUMS = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens", "cost", "estimated_requests")
MEASURES = tuple("gpu_hours" if name == "cost" else name for name in _SUMS)
MAX_DAYS = 3660


@dataclass(frozen=True)
class Report:
    columns: Sequence[str]
    # To be read once. Queries run as it is read, for one day at a time if it is grouped by day.
    rows: Iterable[Sequence[Any]]


def parse_groups(text: str) -> list[str]:
    groups = list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))
    if not groups or set(groups) - set(GROUPS):
        raise ValidationError({"group_by": f"Group by one or more of {', '.join(GROUPS)}."})
    return groups


def report(actor: Actor, period: Range, groups: Sequence[str], **where: Any) -> Report:
    """`where` narrows it to values of the ledger's columns, such as `team="nlp"` or `user_id=7`."""
    if "day" in groups and (period.end - period.start).days > MAX_DAYS:
        raise ValidationError({"to": f"A report by day covers {MAX_DAYS} days at most."})
    parts = list(period.days()) if "day" in groups else [period]
    sources.require_records(parts)
    return Report([*groups, *MEASURES], _rows(actor, parts, groups, where))


def _rows(
    actor: Actor, parts: list[Range], groups: Sequence[str], where: Mapping[str, Any]
) -> Iterator[Sequence[Any]]:
    names = dict(User.objects.values_list("pk", "name")) if "user" in groups else {}
    stored = [name for name in groups if name != "day"]
    # A sum needs some column to be grouped by.
    columns = [_COLUMNS[name] for name in stored] or ["pool"]
    for part in parts:
        totals: dict[tuple[str, ...], Sequence[int]] = {}
        day = part.start.date().isoformat()
        for row in sources.sums(actor, part, columns, _SUMS, where):
            amounts = tuple(map(int, row[len(columns) :]))
            for key in _keys(groups, iter(row), day, names):
                totals[key] = tuple(map(add, totals[key], amounts)) if key in totals else amounts
        for key in sorted(totals):
            requests, *tokens, cost, estimated = totals[key]
            # Refusals alone make no row.
            if requests:
                yield (*key, requests, *tokens, gpu_hours(cost), estimated)


def _keys(
    groups: Sequence[str], values: Iterator[Any], day: str, names: Mapping[int, str]
) -> Iterator[tuple[str, ...]]:
    """A request with several tags counts once under each."""
    choices = []
    for group in groups:
        value: Any = day if group == "day" else next(values)
        choices.append(
            value.split(",") if group == "tag" else [names.get(value, "") if group == "user" else value]
        )
    return product(*choices)
