"""The lines of statements: usage and adjustments at the grain at which money is rounded."""

from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from accounts.actor import Actor
from budgets.money import gpu_hours
from budgets.reports.amounts import LINE, as_money, as_price, cents_of
from budgets.reports.ranges import Days
from budgets.reports.sources import Selection
from budgets.reports.sums import sum_usage


class Line(NamedTuple):
    """It begins with the fields of `LINE`. Usage from before there was a price has no currency."""

    month: str
    org: str
    correction: str
    team: str
    grant: str
    model: str
    currency: str
    price: int
    cost: int
    requests: int

    @property
    def gpu_hours(self) -> Decimal:
        return gpu_hours(self.cost)

    @property
    def per_gpu_hour(self) -> Decimal | None:
        return as_price(self.price, self.currency) if self.currency else None

    @property
    def amount(self) -> Decimal | None:
        cents = cents_of(self.cost, self.price, self.currency)
        return as_money(cents, self.currency) if self.currency else None


class Total(NamedTuple):
    gpu_hours: Decimal
    # By currency.
    amounts: dict[str, Decimal]


def total_of(lines: Iterable[Line]) -> Total:
    cost, cents = 0, Counter[str]()
    for line in lines:
        cost += line.cost
        if line.currency:
            cents[line.currency] += cents_of(line.cost, line.price, line.currency)
    return Total(gpu_hours(cost), {currency: as_money(cents[currency], currency) for currency in cents})


def lines_of(actor: Actor, month: Days, orgs: Iterable[str]) -> list[Line]:
    """In order of their fields, so each organisation's usage comes before its adjustments."""
    totals = sum_usage(Selection(actor, month, {"org__in": orgs}), LINE, ["cost", "requests"])
    return sorted(Line._make((*values, *sums)) for values, sums in totals.items() if any(sums))
