"""Turns sums of cost into money, so that every grouping adds up to the same cents as the statements.

Money is rounded once for each line of a statement. A report that splits a line gives each part the growth
of the line's rounded running total. No part is then more than a cent off, and the parts add up exactly.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from decimal import Decimal
from operator import itemgetter
from typing import Any, NamedTuple

from budgets.money import NANO
from budgets.reports.ranges import Days
from budgets.reports.sources import Selection
from budgets.reports.sums import Totals, add_up, sum_usage
from llmflow.core.config.schema.billing import PRICE_PLACES

# What tells one line of a statement from another. `correction` is empty on the lines of usage.
LINE = ("month", "org", "correction", "team", "grant", "model", "currency", "price")

# The currencies whose smallest coin is not a hundredth, after ISO 4217.
_WITHOUT_CENTS = "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX VND VUV XAF XOF XPF"
_WITH_THOUSANDTHS = "BHD IQD JOD KWD LYD OMR TND"
_PLACES = dict.fromkeys(_WITHOUT_CENTS.split(), 0) | dict.fromkeys(_WITH_THOUSANDTHS.split(), 3)


def cents_of(cost: int, price: int, currency: str) -> int:
    """Halves are rounded away from zero, so that a credit cancels the charge that it mirrors."""
    cent: int = NANO * 10 ** (PRICE_PLACES - _PLACES.get(currency, 2))
    cents = (2 * abs(cost) * price + cent) // (2 * cent)
    return cents if cost >= 0 else -cents


def as_money(cents: int, currency: str) -> Decimal:
    return Decimal(cents).scaleb(-_PLACES.get(currency, 2))


def as_price(price: int, currency: str) -> Decimal:
    """With all its digits, and at least those of the currency's coins."""
    exact = Decimal(price).scaleb(-PRICE_PLACES)
    in_coins = round(exact, _PLACES.get(currency, 2))
    return in_coins if in_coins == exact else exact.normalize()


class Priced(NamedTuple):
    # By measure.
    sums: dict[str, int]
    # By currency.
    money: dict[str, Decimal]


class Pricer:
    """Prices the totals of one report, which may come in batches."""

    def __init__(self, groups: Sequence[str], measures: Sequence[str]) -> None:
        # What the totals have to be summed by.
        self.groups = [*groups, *(column for column in LINE if column not in groups)]
        self._kept, self._cost_at = len(groups), measures.index("cost")
        self._line_of = itemgetter(*map(self.groups.index, LINE))
        self._cost_so_far: dict[tuple[Any, ...], int] = {}

    def price(self, totals: Totals) -> Totals:
        """By the report's own groups, with two more measures: the cents, and the adjustments' part."""
        return add_up(
            (values[: self._kept], (*totals[values], *self._cents(values, totals[values][self._cost_at])))
            for values in sorted(totals)
        )

    def _cents(self, values: tuple[Any, ...], cost: int) -> tuple[int, int]:
        _, _, correction, *_, currency, price = line = self._line_of(values)
        before = self._cost_so_far.get(line, 0)
        self._cost_so_far[line] = before + cost
        cents = cents_of(before + cost, price, currency) - cents_of(before, price, currency)
        return cents, cents if correction else 0


def months_around(usage: Selection) -> Selection:
    """The months that the period touches, which are quicker to read than its days."""
    period = usage.period
    start, end = period.in_days()
    # A range of time can begin within the day before its first whole one.
    first = start if isinstance(period, Days) else start - timedelta(days=1)
    months = Days(Days.month_of(first).start, Days.month_of(end - timedelta(days=1)).end)
    return Selection(usage.actor, months, names=usage.names)


def currencies_around(usage: Selection) -> set[str]:
    found = sum_usage(months_around(usage), ["currency"], ["cost"])
    return {currency for (currency,) in found if currency}


def priced_sums(
    usage: Selection, groups: Sequence[str], measures: Sequence[str]
) -> dict[tuple[Any, ...], Priced]:
    """By the groups' values, with zeros for any that have no usage. The measures must include the cost."""
    pricer = Pricer([*groups, "currency"], measures)
    totals = pricer.price(sum_usage(usage, pricer.groups, measures))
    found: dict[tuple[Any, ...], Priced] = defaultdict(lambda: Priced(dict.fromkeys(measures, 0), {}))
    for (*values, currency), (*sums, cents, _) in totals.items():
        priced = found[tuple(values)]
        for measure, amount in zip(measures, sums, strict=True):
            priced.sums[measure] += amount
        if currency:
            priced.money[currency] = as_money(cents, currency)
    return found
