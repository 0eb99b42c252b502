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
from budgets.reports.sums import Totals, add_up, sum_by_local_day, sum_usage

GROUPS = ("org", "team", "project", "key", "model", "pool", "tag", "user", "day")
_SUMS = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens", "cost", "estimated_requests")
MEASURES = tuple("gpu_hours" if name == "cost" else name for name in _SUMS)
MAX_DAYS = 3660
NAMES_PER_QUERY = 500


@dataclass(frozen=True)
class Report:
    columns: Sequence[str]
    # Can be iterated once only. The queries run meanwhile, some days at a time in a report by day.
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
    summed = [group for group in groups if group != "day"]
    batches: Iterable[Totals]
    if "day" in groups:
        batches, summed = sum_by_local_day(actor, parts, summed, _SUMS, where), ["day", *summed]
    else:
        batches = (sum_usage(actor, part, summed, _SUMS, where) for part in parts)
    places, people = [summed.index(group) for group in groups], {0: ""}
    for totals in batches:
        if "user" in summed:
            totals = _with_peoples_names(totals, summed.index("user"), people)
        for values in sorted(totals):
            requests, *tokens, cost, estimated = totals[values]
            # A group whose requests were all refused gets no row.
            if requests:
                yield (*(values[place] for place in places), requests, *tokens, gpu_hours(cost), estimated)


def _with_peoples_names(totals: Totals, at: int, known: dict[int, str]) -> Totals:
    """Puts a name in place of each ID, and adds those that it looks up to `known`."""
    missing = list({values[at] for values in totals} - known.keys())
    for first in range(0, len(missing), NAMES_PER_QUERY):
        people = User.objects.filter(pk__in=missing[first : first + NAMES_PER_QUERY])
        known.update(people.values_list("pk", "name"))
    return add_up(
        ((*values[:at], known.get(values[at], ""), *values[at + 1 :]), amounts)
        for values, amounts in totals.items()
    )
