"""The forms for budgets' terms. Their days are those of the billing zone, and a last day is included."""

from datetime import date, datetime, timedelta
from typing import Any

from django import forms

from budgets.models import REPEATING, Budget, Period
from budgets.money import gpu_hours
from budgets.periods import as_datetime, billing_zone, local_day, midnight
from budgets.reports.amounts import as_price
from budgets.services import MAX_GPU_HOURS, MAX_LABEL_LENGTH
from llmflow.console.ui.forms import DayField, EditForm, Form, GpuHoursField
from llmflow.core import config

# The services' names for what the forms call days.
DAY_FIELDS = {"starts_at": "first_day", "ends_at": "last_day", "expires_at": "last_day"}


def day_field(label: str, help_text: str = "", *, required: bool = True) -> DayField:
    field = DayField(label)
    field.help_text, field.required = help_text, required
    return field


def written(cost: int | None) -> str:
    """As a form shows an amount."""
    return "" if cost is None else f"{gpu_hours(cost).normalize():f}"


def last_day_before(end: datetime) -> date:
    return local_day(end.timestamp() - 1)


def end_of(day: date, *known: datetime | None) -> datetime:
    """The next midnight. A known end within that day stays as it is, since a form shows only its day."""
    within = (end for end in known if end and last_day_before(end) == day)
    return next(within, as_datetime(midnight(day + timedelta(days=1))))


class PricedForm(Form):
    """Adds the price and the zone to the help of its fields, since a reload can change them."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        billing = config.current().billing
        price = billing.price and f"{as_price(billing.price, billing.currency):,f} {billing.currency}"
        for name, field in self.fields.items():
            if name in ("max_cost", "amount") and price:
                field.help_text = f"{field.help_text} A GPU-hour costs {price}.".strip()
            elif name in ("period", "last_day"):
                field.help_text = f"{field.help_text} Days begin at midnight, {billing_zone()}.".strip()


class TermsForm(PricedForm):
    max_cost = GpuHoursField(
        "Limit", max_value=MAX_GPU_HOURS, help_text="Calls are refused once this much is spent. 0 bars them."
    )
    soft_limit = GpuHoursField(
        "Soft limit",
        required=False,
        help_text="Passing it sends an alert, and no more. Without one, 90% does.",
    )

    def clean(self) -> None:
        super().clean()
        limit, soft = self.cleaned_data.get("max_cost"), self.cleaned_data.get("soft_limit")
        if limit is not None and soft and soft > limit:
            self.add_error("soft_limit", "It may not be above the limit.")


class RepeatingTerms(TermsForm):
    period = forms.ChoiceField(
        label="For each",
        choices=[(period, Period(period).label) for period in REPEATING],
        initial=Period.MONTH,
        help_text="A week starts on Monday.",
    )

    field_order = ["max_cost", "period"]


class GrantTerms(TermsForm):
    first_day = day_field("First day")
    last_day = day_field("Last day")

    field_order = ["max_cost", "first_day", "last_day"]


class NewBudget(RepeatingTerms):
    model = forms.ChoiceField(required=False)
    label = forms.CharField(
        max_length=MAX_LABEL_LENGTH,
        required=False,
        help_text="It tells several budgets apart, such as a daily one beside a monthly one.",
    )


class NewGrant(GrantTerms):
    model = forms.ChoiceField(required=False)
    label = forms.CharField(
        label="Funding code", max_length=MAX_LABEL_LENGTH, help_text="Reports and statements group by it."
    )

    field_order = ["label", *GrantTerms.field_order]


class EditBudget(RepeatingTerms, EditForm):
    pass


class EditGrant(GrantTerms, EditForm):
    pass


class IncreaseForm(PricedForm, EditForm):
    amount = GpuHoursField("Extra in all", help_text="On top of the limit. 0 takes an increase back.")
    last_day = day_field("Last day")


def terms_in_form(budget: Budget) -> dict[str, Any]:
    terms: dict[str, Any] = {"max_cost": written(budget.max_cost), "soft_limit": written(budget.soft_limit)}
    if budget.starts_at and budget.ends_at:
        days = {
            "first_day": local_day(budget.starts_at.timestamp()),
            "last_day": last_day_before(budget.ends_at),
        }
        return terms | days
    return terms | {"period": budget.period}


def terms_for_service(given: dict[str, Any], standing: Budget | None = None) -> dict[str, Any]:
    terms = {name: value for name, value in given.items() if name not in DAY_FIELDS.values()}
    if "last_day" not in given:
        return terms
    start = standing.starts_at if standing else None
    if not start or local_day(start.timestamp()) != given["first_day"]:
        start = as_datetime(midnight(given["first_day"]))
    end = end_of(given["last_day"], standing.ends_at if standing else None)
    return terms | {"period": Period.ONCE, "starts_at": start, "ends_at": end}


def about_last_day(budget: Budget) -> str:
    """Help for the day on which an increase ends."""
    if budget.is_grant:
        return "It ends with the grant at the latest."
    if budget.period == Period.DAY:
        return "Today, for today only. With a later day, the extra comes anew on each day until then."
    last, unit = last_day_before(budget.resets_at), budget.period
    return f"{last.day} {last:%b}, for this {unit} only. With a later day, the extra comes anew each {unit}."
