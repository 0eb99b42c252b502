"""What the console's forms share. They check a value's type, and leave the rules to the services."""

import re
from collections.abc import Iterable
from copy import copy
from datetime import date, timedelta
from typing import Any

from django import forms
from django.core.serializers.json import DjangoJSONEncoder
from django.db.models import Q, QuerySet

from budgets.reports.ranges import Days, today
from llmflow.console.ui.links import PageLink
from llmflow.core.spelling import search_pattern
from llmflow.core.times import YEARS

MAX_LIMIT = 2**31 - 1
DEFAULT_DAYS = 30


class Form(forms.Form):
    # Fields that the dialog shows only once its folded section is opened.
    advanced: tuple[str, ...] = ()

    def choose_from(self, field: str, choices: Iterable[tuple[str, str]]) -> None:
        self.fields[field].choices = list(choices)  # type: ignore[attr-defined]


class EditForm(Form):
    """Edits what stands, which is its `initial`. Save `changes`, so that nobody else's edit is undone."""

    # The values with which it was opened. Django's hidden initials lose an empty list after an error.
    shown = forms.JSONField(required=False, widget=forms.HiddenInput, encoder=DjangoJSONEncoder)
    changes: dict[str, Any]

    def get_initial_for_field(self, field: forms.Field, field_name: str) -> Any:
        if field_name == "shown":
            return {name: self[name].initial for name in self.fields if name != "shown"}
        return super().get_initial_for_field(field, field_name)

    def clean(self) -> None:
        """A field that someone else has changed too is refused once."""
        sent, standing = self.cleaned_data.pop("shown", None), self["shown"].initial
        shown = standing | sent if isinstance(sent, dict) else standing
        self.changes = {
            name: value for name, value in self.cleaned_data.items() if not self._is(name, shown[name], value)
        }
        for name, value in self.changes.items():
            now = standing[name]
            if self._read(name, shown[name]) != self._read(name, now) and not self._is(name, now, value):
                labels = dict(getattr(self.fields[name], "choices", ()))
                items = now if isinstance(now, list) else str(now or "").splitlines()
                text = ", ".join(str(labels.get(item, item)) for item in items)
                made = f"changed this to {text}" if text else "emptied this"
                self.add_error(name, f"Someone has {made} meanwhile. Save again to replace that.")
                shown[name] = now
        data: Any = copy(self.data)
        data["shown"] = self.fields["shown"].prepare_value(shown)
        self.data = data

    def _is(self, name: str, written: Any, cleaned: Any) -> bool:
        return bool(self._read(name, written) == (sorted(cleaned) if isinstance(cleaned, list) else cleaned))

    def _read(self, name: str, written: Any) -> Any:
        try:
            value = self.fields[name].clean(written)
        except forms.ValidationError:
            return written
        return sorted(value) if isinstance(value, list) else value


class LimitField(forms.IntegerField):
    default_error_messages = {
        "zero": "Use 1 or more, or leave it empty. To stop a key, use Suspend on its page."
    }

    def __init__(self, label: str, help_text: str = "") -> None:
        # The browser lets 0 through, so that the answer can say what to do instead.
        super().__init__(label=label, help_text=help_text, min_value=0, max_value=MAX_LIMIT, required=False)

    def validate(self, value: int | None) -> None:
        if value == 0:
            raise forms.ValidationError(self.error_messages["zero"], code="zero")


class GpuHoursField(forms.DecimalField):
    def __init__(self, label: str, **options: Any) -> None:
        super().__init__(label=f"{label}, in GPU-hours", min_value=0, decimal_places=9, **options)

    def widget_attrs(self, widget: forms.Widget) -> dict[str, Any]:
        return super().widget_attrs(widget) | {"step": "any"}


def _validate_year(value: date) -> None:
    if value.year not in YEARS:
        raise forms.ValidationError(f"Use a year from {YEARS[0]} to {YEARS[-1]}.")


class UtcTimeField(forms.DateTimeField):
    def __init__(self, label: str, **options: Any) -> None:
        widget = forms.DateTimeInput({"type": "datetime-local", "step": 1}, "%Y-%m-%dT%H:%M:%S")
        super().__init__(label=f"{label} (UTC)", widget=widget, validators=[_validate_year], **options)


class ListField(forms.CharField):
    """A list, with commas, semicolons or line breaks between its items."""

    def __init__(self, label: str, *, lines: int = 1, **options: Any) -> None:
        widget = forms.Textarea({"rows": lines}) if lines > 1 else forms.TextInput()
        super().__init__(label=label, widget=widget, max_length=16_384, required=False, **options)

    def clean(self, value: Any) -> list[str]:
        return [item.strip() for item in re.findall(r"[^,;\r\n]+", super().clean(value)) if item.strip()]


class DayField(forms.DateField):
    def __init__(self, label: str) -> None:
        super().__init__(label=label, widget=forms.DateInput({"type": "date"}), validators=[_validate_year])


class FilterForm(Form):
    """A form that reads the query string. A field that is missing there takes its `initial`."""

    def __init__(self, query: Any) -> None:
        super().__init__({}, auto_id="filter-%s")
        initial = {name: self.get_initial_for_field(field, name) for name, field in self.fields.items()}
        self.data = initial | query.dict()


class SearchForm(FilterForm):
    q = forms.CharField(label="Search", required=False, max_length=200, widget=forms.SearchInput)
    # The search box's placeholder.
    hint = "Name"

    def __init__(self, query: Any) -> None:
        super().__init__(query)
        self.fields["q"].widget.attrs["placeholder"] = self.hint

    def narrow(self, rows: QuerySet[Any], *columns: str) -> QuerySet[Any]:
        """The rows that have each searched word in one of the columns, and that meet `condition`."""
        if not self.is_valid():
            return rows.none()
        for word in self.cleaned_data["q"].split():
            # Beyond ASCII, what a database takes for another case depends on it and on its locale.
            lookup, text = ("icontains", word) if word.isascii() else ("regex", search_pattern(word))
            found = [(f"{column}__{lookup}", text) for column in columns]
            rows = rows.filter(Q(*found, _connector=Q.OR))
        return rows.filter(self.condition())

    def condition(self) -> Q:
        return Q()


class StateSearch(SearchForm):
    state = forms.ChoiceField(choices=[("active", "Active"), ("disabled", "Disabled")], initial="active")

    def condition(self) -> Q:
        return Q(disabled_at__isnull=self.cleaned_data["state"] == "active")


class DayRangeForm(FilterForm):
    """Whole local days. Both ends are included, as people expect of a calendar."""

    first = DayField("First day")
    last = DayField("Last day")

    def get_initial_for_field(self, field: forms.Field, field_name: str) -> Any:
        ends = {"first": recent_days().start, "last": today()}
        return ends.get(field_name) or super().get_initial_for_field(field, field_name)

    def clean(self) -> None:
        first, last = self.cleaned_data.get("first"), self.cleaned_data.get("last")
        if first and last and last < first:
            self.add_error("last", "This is before the first day.")

    @property
    def period(self) -> Days:
        return Days.through(self.cleaned_data["first"], self.cleaned_data["last"])


def recent_days() -> Days:
    last = today()
    return Days.through(last - timedelta(days=DEFAULT_DAYS - 1), last)


def period_shortcuts(query: Any, form: DayRangeForm) -> list[PageLink]:
    """Links to common ranges of days, which keep the other filters."""
    now = today()
    last_month_end = now.replace(day=1) - timedelta(days=1)
    periods = {
        "Today": (now, now),
        "7 days": (now - timedelta(days=6), now),
        f"{DEFAULT_DAYS} days": (now - timedelta(days=DEFAULT_DAYS - 1), now),
        "This month": (now.replace(day=1), now),
        "Last month": (last_month_end.replace(day=1), last_month_end),
        "This year": (now.replace(month=1, day=1), now),
    }
    kept, links = query.copy(), []
    kept.pop("page", None)
    for label, (first, last) in periods.items():
        kept["first"], kept["last"] = str(first), str(last)
        is_shown = (first, last) == (form.cleaned_data.get("first"), form.cleaned_data.get("last"))
        links.append(PageLink(label, f"?{kept.urlencode()}", "current" if is_shown else "plain"))
    return links
