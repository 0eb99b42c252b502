"""The spend report: every row of a grouping, in the order of their names."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from django.core.exceptions import ValidationError

from accounts.actor import Actor
from accounts.models import User
from budgets.money import gpu_hours
from budgets.reports.ranges import Range
from budgets.reports.sources import require_records
from budgets.reports.sums import add_up, sum_usage

GROUPS = ("org", "team", "project", "key", "model", "pool", "tag", "user", "day")
_SUMS = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens", "cost", "estimated_requests")
MEASURES = tuple("gpu_hours" if name == "cost" else name for name in _SUMS)
MAX_DAYS = 3660


@dataclass(frozen=True)
class Report:
    columns: Sequence[str]
    # Can be iterated once only. The queries run meanwhile, one day at a time in a report by day.
    rows: Iterable[Sequence[Any]]


def parse_groups(text: str) -> list[str]:
    groups = list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))
    if not groups or set(groups) - set(GROUPS):
        raise ValidationError({"group_by": f"Group by one or more of {', '.join(GROUPS)}."})
    # Two teams may name a project alike, and their sum would mean nothing.
    return [*groups, "team"] if "project" in groups and "team" not in groups else groups


def report(actor: Actor, period: Range, groups: Sequence[str], **where: Any) -> Report:
    """`where` narrows the report to values of the ledger's columns, such as `team="nlp"` or `user_id=7`."""
    if "day" in groups and (period.end - period.start).days > MAX_DAYS:
        raise ValidationError({"to": f"A report by day covers {MAX_DAYS} days at most."})
    parts = list(period.days()) if "day" in groups else [period]
    require_records(parts)
    return Report([*groups, *MEASURES], _rows(actor, parts, groups, where))


def _rows(
    actor: Actor, parts: list[Range], groups: Sequence[str], where: Mapping[str, Any]
) -> Iterator[Sequence[Any]]:
    # A report's days begin at its range's own midnight, not UTC's, so each is summed as a range of its own.
    summed = [group for group in groups if group != "day"]
    people = dict(User.objects.values_list("pk", "name")) if "user" in groups else {}

    def names(values: Sequence[Any], day: str) -> tuple[str, ...]:
        named = list(values)
        if "user" in groups:
            named[summed.index("user")] = people.get(values[summed.index("user")], "")
        if "day" in groups:
            named.insert(groups.index("day"), day)
        return tuple(named)

    for part in parts:
        day, totals = part.start.date().isoformat(), sum_usage(actor, part, summed, _SUMS, where)
        if "user" in groups or "day" in groups:
            totals = add_up((names(values, day), amounts) for values, amounts in totals.items())
        for key in sorted(totals):
            requests, *tokens, cost, estimated = totals[key]
            # A group whose requests were all refused gets no row.
            if requests:
                yield (*key, requests, *tokens, gpu_hours(cost), estimated)
