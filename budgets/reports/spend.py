"""The spend report: every row of a grouping, in the order of their names."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any

from django.core.exceptions import ValidationError

from accounts.actor import Actor
from accounts.models import User
from budgets.models import Adjustment
from budgets.models.usage import INTERRUPTIONS
from budgets.money import gpu_hours
from budgets.periods import HOUR
from budgets.reports.amounts import Pricer, as_money, currencies_around, months_around
from budgets.reports.ranges import Period, Range
from budgets.reports.sources import Selection, require_records
from budgets.reports.sums import Totals, add_up, sum_by_local_day, sum_usage
from llmflow.core import config

GROUPS = ("org", "team", "project", "key", "model", "pool", "tag", "user", "grant", "day", "month")
_SUMS = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens", "cost", "estimated_requests")
MEASURES = tuple("gpu_hours" if name == "cost" else name for name in _SUMS)
# These follow, the first wherever there is money or an adjustment, and the others wherever there is money.
ADJUSTED, MONEY = ("adjusted_gpu_hours",), ("amount", "adjusted_amount", "currency")
# These come last, and only when asked for, since scripts may read the others by their places.
PAUSES = ("pauses", "moves", "lost_slot_hours")
# This follows all the others, if the months that a report touches have any audio.
AUDIO = "audio_seconds"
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


def slot_hours(slot_ms: int) -> Decimal:
    return round(Decimal(slot_ms) / (1000 * HOUR), 6)


def report(
    actor: Actor, period: Period, groups: Sequence[str], *, with_pauses: bool = False, **where: Any
) -> Report:
    """`where` narrows the report to values of the ledger's columns, such as `team="nlp"` or `user_id=7`."""
    if "day" in groups and len(list(islice(period.days(), MAX_DAYS + 1))) > MAX_DAYS:
        raise ValidationError({"to": f"A report by day covers {MAX_DAYS} days at most."})
    if isinstance(period, Range):
        require_records(list(period.days()) if "day" in groups else [period])
    usage = Selection(actor, period, where)
    currencies = currencies_around(usage) or {config.current().billing.currency} - {""}
    columns = [*groups, *MEASURES]
    if currencies or Adjustment.objects.exists():
        columns += ADJUSTED + MONEY if currencies else ADJUSTED
    rows = _rows(usage, groups, currencies, with_pauses)
    has_audio = any(audio_ms for (audio_ms,) in sum_usage(months_around(usage), [], ["audio_ms"]).values())
    extra = [*PAUSES * with_pauses, *[AUDIO] * has_audio]
    return Report([*columns, *extra], ((*row[: len(columns)], *last[: len(extra)]) for row, last in rows))


def _rows(
    usage: Selection, groups: Sequence[str], currencies: set[str], with_pauses: bool
) -> Iterator[tuple[Sequence[Any], Sequence[Any]]]:
    """Each row, and apart from it the columns of `PAUSES` and `AUDIO`."""
    # By day first. Amounts in two currencies cannot be added, so each then gets its own row.
    kept = sorted(groups, key=lambda group: group != "day") + ["currency"] * (len(currencies) > 1)
    measures = [*_SUMS, "adjusted", "audio_ms", *INTERRUPTIONS * with_pauses]
    pricer = Pricer(kept, measures) if currencies else None
    summed = pricer.groups if pricer else kept
    batches: Iterable[Totals]
    if "day" in groups:
        batches = sum_by_local_day(usage, summed[1:], measures)
    else:
        batches = [sum_usage(usage, summed, measures)]
    places, people = [kept.index(group) for group in groups], {0: ""}
    for batch in batches:
        totals = pricer.price(batch) if pricer else batch
        if "user" in kept:
            totals = _with_peoples_names(totals, kept.index("user"), people)
        for values in sorted(totals):
            requests, prompt, completion, cached, cost, estimated, adjusted, audio_ms, *more = totals[values]
            pauses, cents = ((*more[:2], slot_hours(more[2])), more[3:]) if with_pauses else ((), more)
            # A group whose requests were all refused gets no row.
            if requests or adjusted or any(cents):
                currency = values[-1] if len(currencies) > 1 else min(currencies, default="")
                row = (
                    *(str(values[place]) for place in places),
                    *(requests, prompt, completion, cached, gpu_hours(cost), estimated, gpu_hours(adjusted)),
                    *(as_money(amount, currency) for amount in cents),
                    currency,
                )
                yield row, (*pauses, Decimal(audio_ms).scaleb(-3))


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
