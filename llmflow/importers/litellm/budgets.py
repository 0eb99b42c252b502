"""Turns LiteLLM's budgets, in dollars for any length of time, into ours."""

import re
from dataclasses import replace
from decimal import Decimal
from typing import Any

from django.utils import timezone

from budgets.models import Period
from budgets.services import MAX_GPU_HOURS
from llmflow.importers.litellm.database import Row, Tables, mapping, mappings, moment
from llmflow.importers.litellm.model_lists import ModelLists
from llmflow.importers.report import Report
from llmflow.importers.sources import ImportFailed
from llmflow.importers.wanted import WantedBudget

LABEL = "LiteLLM"
# Keeps a team's members from making keys that work.
BAR = WantedBudget(label="Barred in LiteLLM", period=Period.DAY.value, max_cost=Decimal(0))

_WORDS = {"hourly": "1h", "daily": "1d", "weekly": "7d", "monthly": "30d"}
_HOURS = {"s": 1 / 3600, "m": 1 / 60, "h": 1, "d": 24, "w": 7 * 24, "mo": 30 * 24}
_PERIODS = {24: Period.DAY.value, 7 * 24: Period.WEEK.value, 30 * 24: Period.MONTH.value}


class Budgets:
    def __init__(self, tables: Tables, lists: ModelLists, rate: Decimal | None, report: Report) -> None:
        self._lists, self._rate, self._report = lists, rate, report
        self._windows = {
            (row["entity_type"].lower(), row["entity_id"], row["window_duration"]): row.get("spend")
            for row in tables["BudgetWindowSpend"]
        }

    def of(self, title: str, terms: Row, entity: tuple[str, str] = ("", "")) -> list[WantedBudget]:
        """`terms` has a budget's columns and `spend`. `entity` finds what its windows have spent."""
        budgets = [self.one(title, terms)]
        for window in mappings(terms.get("budget_limits")):
            duration = window.get("budget_duration", "")
            spend = self._windows.get((*entity, duration), terms.get("spend"))
            window = {**window, "spend": spend, "budget_reset_at": window.get("reset_at")}
            budgets.append(self.one(title, window, f"{LABEL} {str(duration)[:20]}"))
        for name, stated in mapping(terms.get("model_max_budget")).items():
            for model in self._lists.models_budgeted_as(name):
                spend = mapping(terms.get("model_spend")).get(name)
                budgets.append(self._on_model(f"{title} on {name}", model, stated, spend))
        return combined([budget for budget in budgets if budget])

    def one(self, title: str, terms: Row, label: str = LABEL) -> WantedBudget | None:
        if (most := self._hours(terms.get("max_budget"))) is None:
            return None
        resets_at = moment(terms.get("budget_reset_at")) if terms.get("budget_duration") else None
        period = self._period(title, terms.get("budget_duration"))
        # A LiteLLM that has been stopped still shows what was spent in a period that has since ended.
        is_past = resets_at and resets_at <= timezone.now()
        spent = Decimal(0) if is_past or not most else self._hours(terms.get("spend")) or Decimal(0)
        soft = self._hours(terms.get("soft_budget")) if most else None
        return WantedBudget(label=label, period=period, max_cost=most, soft_limit=soft, spent=spent)

    def _on_model(self, title: str, model: str, stated: Any, spend: Any) -> WantedBudget | None:
        terms = stated if isinstance(stated, dict) else {"max_budget": stated}
        terms = {
            "max_budget": terms.get("max_budget", terms.get("budget_limit")),
            "budget_duration": terms.get("budget_duration") or terms.get("time_period"),
            "spend": spend,
        }
        if not (budget := self.one(title, terms)):
            return None
        if budget.period == Period.ONCE:
            # A scope's grants add up, so one on a model would raise what the scope may spend.
            self._report.note("Budgets on a model that never reset, which become 0", title)
            return replace(BAR, model=model)
        if spend is None:
            self._report.note("Budgets on a model whose spend is not in the database, and starts at 0", title)
        return replace(budget, model=model)

    def _period(self, title: str, duration: object) -> str:
        """The shortest of ours that is at least as long. With the same amount, it never allows more."""
        if not duration:
            return Period.ONCE.value
        text = str(duration).strip().lower()
        parts = re.fullmatch(r"([0-9]{1,9}) ?(mo|[smhdw])", _WORDS.get(text, text))
        hours = round(int(parts[1]) * _HOURS[parts[2]], 6) if parts else float("inf")
        period = next((period for length, period in _PERIODS.items() if hours <= length), Period.ONCE.value)
        if hours not in _PERIODS:
            now = "is given once" if period == Period.ONCE else f"is for a {period}"
            self._report.note(
                "Budgets whose period has no equivalent", f"{title}: the amount for {text} {now}"
            )
        return period

    def _hours(self, dollars: Any) -> Decimal | None:
        if dollars is None or not (amount := Decimal(dollars)).is_finite():
            return None
        if amount > 0 and self._rate is None:
            raise ImportFailed("LiteLLM's budgets are in dollars; give --gpu-hours-per-dollar")
        return min(max(amount, Decimal(0)) * (self._rate or 0), Decimal(MAX_GPU_HOURS))


def labelled(budgets: list[WantedBudget], whose: str) -> list[WantedBudget]:
    """For another's budgets that stand beside a scope's own."""
    return [replace(each, label=each.label.replace(LABEL, f"{LABEL} {whose}")) for each in budgets]


def combined(budgets: list[WantedBudget]) -> list[WantedBudget]:
    """Keeps the one with least left wherever a scope can have only one. Its grants would add up."""
    kept: dict[tuple[str, ...], WantedBudget] = {}
    for budget in sorted(budgets, key=lambda budget: budget.max_cost - budget.spent):
        kept.setdefault(
            (budget.period,) if budget.period == Period.ONCE else (budget.model, budget.label), budget
        )
    # Under the default's label, a person's grant stands in for their copy of it.
    if (grant := kept.get((Period.ONCE,))) and any(
        b.period == Period.ONCE and b.label == LABEL for b in budgets
    ):
        kept[Period.ONCE,] = replace(grant, label=LABEL)
    return list(kept.values())
