"""An organisation's statement for a month: its usage, its adjustments, and its share of each pool."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import Min, QuerySet

from accounts.actor import Actor
from accounts.models import Names, Organisation
from budgets.models import Adjustment
from budgets.reports.lines import Line, Total, lines_of, total_of
from budgets.reports.ranges import Days, today
from budgets.reports.spend import Report
from proxy.statements.shares import Share, shares_of

_OF_LINE = ("team", "grant", "model", "requests", "gpu_hours", "per_gpu_hour", "amount", "currency")
_OF_SHARE = tuple(field for field in Share._fields if field != "org")
COLUMNS = ("month", "org", "kind", *_OF_LINE, "adjustment", "reason", "first_day", "last_day", *_OF_SHARE)


@dataclass(frozen=True)
class Adjusted:
    """One adjustment's lines in one statement."""

    # One of its rows, for what they all share.
    row: Adjustment
    lines: list[Line]


@dataclass(frozen=True)
class Statement:
    org: str
    # The month's first day.
    month: date
    usage: list[Line]
    adjustments: list[Adjusted]
    shares: list[Share]

    @property
    def has_ended(self) -> bool:
        return Days.month_of(self.month).end <= today()

    @cached_property
    def adjusted(self) -> list[Line]:
        return [line for adjustment in self.adjustments for line in adjustment.lines]

    @cached_property
    def usage_total(self) -> Total:
        return total_of(self.usage)

    @cached_property
    def adjustments_total(self) -> Total:
        return total_of(self.adjusted)

    @cached_property
    def total(self) -> Total:
        return total_of([*self.usage, *self.adjusted])


def orgs_for(actor: Actor) -> QuerySet[Organisation]:
    """Those whose statements the actor may read. A role on a team would give only a part of one."""
    orgs = Organisation.objects.order_by("name")
    return orgs if actor.sees_everything else orgs.filter(name__in=actor.readable_orgs)


def statements_of(actor: Actor, month: Days, org: str = "") -> list[Statement]:
    """Of the named organisation, or of all that the actor may read. A disabled one's only if it has any."""
    orgs = orgs_for(actor).filter(name=Names.load().current("org", org)) if org else orgs_for(actor)
    if org and not orgs:
        raise ValidationError({"org": "There is no such organisation, or you may not read its statements."})
    lines, shares = lines_of(actor, month, [each.name for each in orgs]), shares_of(actor, month)
    rows = Adjustment.objects.filter(correction__in={line.correction for line in lines} - {""})
    firsts = rows.values("correction").annotate(first=Min("pk")).values("first")
    oldest_first = list(Adjustment.objects.filter(pk__in=firsts).order_by("pk"))
    statements = []
    for each in orgs:
        own: dict[str, list[Line]] = {}
        for line in lines:
            if line.org == each.name:
                own.setdefault(line.correction, []).append(line)
        adjusted = [Adjusted(row, own[row.correction]) for row in oldest_first if row.correction in own]
        held = [share for share in shares if share.org == each.name]
        if org or own or held or not each.disabled:
            statements.append(Statement(each.name, month.start, own.get("", []), adjusted, held))
    return statements


def as_report(statements: Iterable[Statement]) -> Report:
    """One table. It has no rows of totals, so that a column can be summed and months pasted together."""
    rows = (
        [({"month": f"{statement.month:%Y-%m}", "org": statement.org} | row).get(name) for name in COLUMNS]
        for statement in statements
        for row in _rows_of(statement)
    )
    return Report(COLUMNS, rows)


def _rows_of(statement: Statement) -> Iterator[dict[str, Any]]:
    for line in statement.usage:
        yield {"kind": "usage", **_fields(line, _OF_LINE)}
    for adjustment in statement.adjustments:
        row = adjustment.row
        about = {"adjustment": row.correction, "reason": row.reason}
        days = {"first_day": row.repriced_from or row.day, "last_day": row.repriced_to or row.day}
        for line in adjustment.lines:
            yield {"kind": "adjustment", **_fields(line, _OF_LINE), **about, **days}
    for share in statement.shares:
        yield {"kind": "share", **_fields(share, _OF_SHARE)}


def _fields(source: object, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}
