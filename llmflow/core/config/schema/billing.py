"""The block that puts a price on GPU-hours, and says when a day begins."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from zoneinfo import ZoneInfo, available_timezones

from llmflow.core.config import values
from llmflow.core.config.problems import Problem, suggestion
from llmflow.core.config.sections import Section, attribute

# A price is kept as a whole number of millionths, so that rollups can be told apart by it exactly.
PRICE_PLACES = 6


def _time_zone(value: object) -> ZoneInfo:
    if (name := values.text(value)) == "UTC":
        return ZoneInfo(name)
    # "localtime" is whatever the machine is set to, on which replicas may differ.
    if name not in (known := available_timezones() - {"localtime"}):
        raise ValueError(f'must be the name of a time zone, like "Europe/Paris"{suggestion(name, known)}')
    return ZoneInfo(name)


def _price(value: object) -> Decimal:
    if (price := values.exact(0, 10**9)(value)).scaleb(PRICE_PLACES) % 1:
        raise ValueError(f"must have at most {PRICE_PLACES} decimal places")
    return price


@dataclass(frozen=True, kw_only=True)
class Billing(Section):
    stated_currency: str | None = attribute(
        values.matching(r"[A-Z]{3}", 'a code of three capital letters, like "EUR"'), None, name="currency"
    )
    per_gpu_hour: Decimal | None = attribute(_price, None)
    time_zone: ZoneInfo = attribute(_time_zone, "UTC")

    @cached_property
    def currency(self) -> str:
        return self.stated_currency or ""

    @cached_property
    def price(self) -> int:
        """Millionths of the currency for each GPU-hour."""
        return int((self.per_gpu_hour or Decimal(0)).scaleb(PRICE_PLACES))

    def check(self) -> Iterator[Problem]:
        for given, needed in (("currency", "per_gpu_hour"), ("per_gpu_hour", "currency")):
            if given in self.source.attributes and needed not in self.source.attributes:
                yield self.source.problem(given, f"{given} needs {needed} as well")
