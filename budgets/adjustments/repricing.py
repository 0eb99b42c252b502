"""Works out what recorded usage should have cost, less what it has been charged so far.

What it has been charged includes earlier repricings. So the same repricing a second time finds nothing,
and one that overlaps or undoes another corrects only the difference.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.db.models import QuerySet, Sum

from accounts.models.names import KINDS, Names
from budgets.models import Adjustment, Rollup, Span
from budgets.money import Tokens, cost_of, cost_of_audio, shared_out
from budgets.reports.ranges import Days
from budgets.reports.sources import Part
from budgets.reports.sums import under_every_name
from llmflow.core.config.schema import Cost

# All rows are written in one transaction, for which every other change waits.
MAX_ROWS = 20_000
MAX_ROWS_READ = 200_000

_WHOSE = ("day", "model", "tags", "org", "team", "project", "pool", "key", "user_id", "grant")
_USED = ("cost", "requests", "prompt_tokens", "completion_tokens", "cached_tokens", "audio_ms")


class Price(NamedTuple):
    """Of a GPU-hour, as records keep it."""

    currency: str
    price: int


@dataclass
class _Usage:
    """One key's use of one model on one day. It has several prices if the price changed on that day."""

    requests: int = 0
    tokens: dict[Price, Tokens] = field(default_factory=dict)
    audio_ms: Counter[Price] = field(default_factory=Counter)
    recorded: Counter[Price] = field(default_factory=Counter)
    charged: Counter[Price] = field(default_factory=Counter)


def differences(
    days: Days,
    where: Mapping[str, Any],
    tag: str,
    token_prices: Callable[[str], Cost | None],
    price: Price | None,
) -> list[Adjustment]:
    """Unsaved rows. A model without token prices keeps its GPU-hours, and without `price` money's stays."""
    rows = []
    for values, usage in _usage_in(days, where, tag).items():
        whose = dict(zip(_WHOSE, values, strict=True))
        if (prices := token_prices(whose["model"])) and prices.batch_factor != 1:
            raise _has_two_classes(whose["model"])
        due = _due(usage, prices)
        change = Counter({price: due.total()}) if price else due
        change.subtract(usage.charged)
        rows += [Adjustment(**whose, **at._asdict(), cost=cost) for at, cost in change.items() if cost]
        if len(rows) > MAX_ROWS:
            raise _too_much()
    return rows


def _due(usage: _Usage, prices: Cost | None) -> Counter[Price]:
    """The right cost, under the prices of a GPU-hour that apply to it now."""
    charged = +usage.charged
    if not prices:
        return charged
    due = Counter({at: cost_of(tokens, prices) for at, tokens in usage.tokens.items()})
    due.update({at: cost_of_audio(audio_ms, prices) for at, audio_ms in usage.audio_ms.items()})
    # Each request was rounded to a nano-GPU-hour by itself, and that is no error.
    if 2 * abs(due.total() - charged.total()) <= usage.requests and due.total():
        return charged
    if not charged or charged.keys() == (+usage.recorded).keys():
        return due
    # An earlier repricing has moved the cost to another price than its tokens were recorded under.
    return Counter(shared_out(due.total(), charged))


def _usage_in(days: Days, where: Mapping[str, Any], tag: str) -> dict[tuple[Any, ...], _Usage]:
    names = Names.load()
    scope = under_every_name(where, names)

    def sums(rows: QuerySet[Any], *measures: str) -> Iterator[tuple[tuple[Any, ...], Price, list[int]]]:
        current = {f"current_{kind}": names.current_in_sql(kind) for kind in KINDS}
        columns = [f"current_{name}" if name in KINDS else name for name in _WHOSE]
        rows = rows.filter(scope, tags__contains=tag).annotate(**current)
        summed = (
            rows.values_list(*columns, *Price._fields).annotate(*[Sum(name) for name in measures]).order_by()
        )
        if len(found := list(summed[: MAX_ROWS_READ + 1])) > MAX_ROWS_READ:
            raise _too_much()
        for row in found:
            whose, (currency, price, *amounts) = row[: len(_WHOSE)], row[len(_WHOSE) :]
            if not tag or tag in whose[_WHOSE.index("tags")].split(","):
                yield whose, Price(currency, price), [int(amount) for amount in amounts]

    found: dict[tuple[Any, ...], _Usage] = defaultdict(_Usage)
    rollups = Rollup.objects.filter(Part(Span.DAY, days).condition, requests__gt=0)
    for whose, price, (cost, requests, *tokens, audio_ms) in sums(rollups, *_USED):
        usage = found[whose]
        usage.requests += requests
        usage.audio_ms[price] = audio_ms
        usage.tokens[price], usage.recorded[price], usage.charged[price] = Tokens(*tokens), cost, cost
    repricings = Adjustment.objects.filter(day__gte=days.start, day__lt=days.end).exclude(repriced_from=None)
    for whose, price, (cost,) in sums(repricings, "cost"):
        found[whose].charged[price] += cost
    return found


def _has_two_classes(model: str) -> ValidationError:
    return ValidationError(
        f"The model {model} has a batch_factor, and rollups do not say which of its tokens were in the batch "
        "class. Credit or charge an amount instead, or state only the price of a GPU-hour."
    )


def _too_much() -> ValidationError:
    return ValidationError(
        f"This is too much to reprice at once: over {MAX_ROWS:,} corrections, or {MAX_ROWS_READ:,} rows to "
        "examine, each of one key, model and day. Take fewer days, or one organisation at a time."
    )
