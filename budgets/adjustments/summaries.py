"""One adjustment as people see it. It is stored as a row for each key, model and day that it corrects."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.db.models import Min, QuerySet, Sum

from accounts.actor import Actor
from accounts.models import Names, User
from budgets.ledger.scopes import NAMED_AFTER
from budgets.models import Adjustment
from budgets.reports.lines import Line, Total, total_of

# The scope of a repricing of everyone's usage, and its kind.
GATEWAY = "gateway"

_FIELDS = ("booked_on", "org", "correction", "team", "grant", "model", "currency", "price", "cost")


@dataclass(frozen=True)
class Summary:
    # Any one of its rows, for what they all share.
    row: Adjustment
    # Its scope, as people write it now.
    kind: str
    name: str
    made_by: str
    lines: list[Line]

    @cached_property
    def total(self) -> Total:
        return total_of(self.lines)

    @property
    def months(self) -> list[str]:
        """Those whose statements it is in."""
        return sorted({line.month for line in self.lines})


def first_rows(actor: Actor) -> QuerySet[Adjustment]:
    """A row of each adjustment that concerns the actor, newest first."""
    firsts = Adjustment.objects.visible_to(actor).values("correction").annotate(first=Min("pk"))
    return Adjustment.objects.filter(pk__in=firsts.values("first")).order_by("-pk")


def summaries_of(actor: Actor, firsts: Sequence[Adjustment]) -> list[Summary]:
    """With only the lines that the actor may see."""
    rows = Adjustment.objects.visible_to(actor).filter(correction__in=[row.correction for row in firsts])
    return _summaries(firsts, rows.values_list(*_FIELDS[:-1]).annotate(Sum("cost")).order_by())


def summary_of(first: Adjustment, rows: Iterable[Adjustment]) -> Summary:
    """For rows that need not be stored yet."""
    return _summaries([first], ([getattr(row, field) for field in _FIELDS] for row in rows))[0]


def _summaries(firsts: Sequence[Adjustment], rows: Iterable[Sequence[Any]]) -> list[Summary]:
    names, costs = Names.load(), Counter[tuple[Any, ...]]()
    for day, org, correction, team, grant, model, currency, price, cost in rows:
        whose = (names.current("org", org), correction, names.current("team", team))
        costs[f"{day:%Y-%m}", *whose, grant, names.current("model", model), currency, price] += cost
    lines = defaultdict(list)
    for line in sorted(Line._make((*values, cost, 0)) for values, cost in costs.items() if cost):
        lines[line.correction].append(line)
    ids = {row.user_id for row in firsts} | {
        int(row.created_by) for row in firsts if row.created_by.isdecimal()
    }
    people = User.objects.in_bulk(ids)
    makers = {str(pk): person.name for pk, person in people.items()}
    return [
        Summary(
            row,
            *_scope_of(row, names, people),
            makers.get(row.created_by, row.created_by),
            lines[row.correction],
        )
        for row in firsts
    ]


def _scope_of(row: Adjustment, names: Names, people: dict[int, User]) -> tuple[str, str]:
    kind, _, path = row.scope.partition(":")
    account, slash, rest = path.partition("/")
    if kind == "user":
        rest = str(people.get(row.user_id, ""))
    return kind, names.current(NAMED_AFTER.get(kind, ""), account) + slash + rest
