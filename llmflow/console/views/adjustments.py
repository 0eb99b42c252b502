"""The list of adjustments, and the forms that make one after a preview."""

import hashlib
from typing import Any

from django import forms
from django.http import HttpResponse

from accounts import rights
from budgets.adjustments import services
from budgets.adjustments.summaries import GATEWAY, first_rows, summaries_of
from budgets.models import Adjustment
from budgets.reports.ranges import Days, today
from budgets.wording import holder_of
from llmflow.console import lookups
from llmflow.console.ui.dialogs import bind, done, errors_on
from llmflow.console.ui.forms import DayField, Form
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, page, paged, show
from llmflow.console.ui.scope_choice import choose_scope, chosen_scope
from llmflow.core import config

SHOWN_LINES = 200


def _number(label: str, help_text: str = "") -> forms.DecimalField:
    widget = forms.NumberInput({"step": "any"})
    return forms.DecimalField(label=label, help_text=help_text, required=False, max_digits=20, widget=widget)


class AdjustmentForm(Form):
    id = forms.SlugField(max_length=64, widget=forms.HiddenInput)
    model = forms.ChoiceField(required=False)
    reason = forms.CharField(
        max_length=services.MAX_REASON_LENGTH, help_text="Printed on the statement, for all whom it concerns."
    )
    restate = forms.ChoiceField(
        label="If its month has ended",
        choices={"": "Put it in this month's statement", "yes": "Change that month's statement"},
        required=False,
        help_text="Change only a statement that is not handed over yet. Budgets count it on its own day.",
    )

    kinds: tuple[str, ...]

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.choose_from("model", [("", "All models"), *((name, name) for name in config.current().models)])
        self.order_fields([name for name in self.fields if name not in ("reason", "restate")])

    def clean_restate(self) -> bool:
        return bool(self.cleaned_data["restate"])

    def terms(self, scope: dict[str, Any]) -> services.Amount | services.Repricing:
        raise NotImplementedError


class AmountForm(AdjustmentForm):
    direction = forms.TypedChoiceField(
        label="Credit or charge", choices={-1: "Credit", 1: "Charge"}, coerce=int
    )
    size = forms.DecimalField(
        label="Amount", min_value=0, max_digits=20, widget=forms.NumberInput({"step": "any"})
    )
    unit = forms.ChoiceField(label="In")
    grant = forms.CharField(label="Funding code", max_length=64, required=False)
    day = DayField("Day that it concerns")

    kinds = services.AMOUNT_KINDS

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        currency = config.current().billing.currency
        self.choose_from("unit", [("amount", currency)] * bool(currency) + [("gpu_hours", "GPU-hours")])

    def terms(self, scope: dict[str, Any]) -> services.Amount:
        fields = self.cleaned_data | scope
        unit, signed = fields.pop("unit"), fields.pop("direction") * fields.pop("size")
        return services.Amount(**fields, **{unit: signed})


class RepricingForm(AdjustmentForm):
    first = DayField("First day")
    last = DayField("Last day")
    per_gpu_hour = _number("Money for a GPU-hour")
    input_per_mtok = _number("GPU-hours for a million input tokens")
    cached_per_mtok = _number("GPU-hours for a million cached tokens")
    output_per_mtok = _number("GPU-hours for a million output tokens")
    audio_per_minute = _number("GPU-hours for a minute of audio")

    kinds = services.REPRICING_KINDS
    advanced = ("per_gpu_hour", *services.MODEL_PRICES)

    def clean(self) -> None:
        first, last = self.cleaned_data.get("first"), self.cleaned_data.get("last")
        if first and last and last < first:
            self.add_error("last", "This is before the first day.")

    def terms(self, scope: dict[str, Any]) -> services.Repricing:
        fields = self.cleaned_data | scope
        days = Days.through(fields.pop("first"), fields.pop("last"))
        return services.Repricing(days=days, **fields)


@page
def adjustments(request: PageRequest) -> HttpResponse:
    listing = paged(request, first_rows(request.actor))
    actions = [
        PageLink("Credit or charge", url("new-adjustment")),
        PageLink("Reprice usage", url("reprice"), "primary"),
    ]
    header = PageHeader(
        "Adjustments",
        "Corrections to what was charged. To undo one, make its opposite.",
        breadcrumbs=[PageLink("Statements", url("statements"))],
        actions=actions * rights.may_adjust(request.actor),
    )
    return show(
        request, "adjustments", header, listing=listing, rows=summaries_of(request.actor, list(listing))
    )


@page
def adjustment(request: PageRequest, name: str) -> HttpResponse:
    row = lookups.one_of(Adjustment.objects.visible_to(request.actor), correction=name)
    (summary,) = summaries_of(request.actor, [row])
    header = PageHeader("Adjustment", name, breadcrumbs=_breadcrumbs())
    return show(request, "adjustment", header, summary=summary, lines=summary.lines[:SHOWN_LINES])


@page
def new_adjustment(request: PageRequest) -> HttpResponse:
    return _preview_then_adjust(request, AmountForm, "Credit or charge", "")


@page
def reprice(request: PageRequest) -> HttpResponse:
    note = (
        "Charges whole days again at the prices that the configuration has now, or at those that you state."
    )
    return _preview_then_adjust(request, RepricingForm, "Reprice usage", note)


def _preview_then_adjust(
    request: PageRequest, kind: type[AdjustmentForm], title: str, note: str
) -> HttpResponse:
    """Only terms that have been previewed are carried out. An edit after the preview gives another."""
    rights.require(rights.may_adjust(request.actor), "make adjustments")
    scope = {name: request.GET.get(name, "") for name in ("kind", "name")}
    is_everyone, chosen = scope == {"kind": GATEWAY, "name": ""}, chosen_scope(request)
    if scope["kind"] not in kind.kinds or not (chosen or is_everyone):
        return choose_scope(request, title, kind.kinds, _breadcrumbs(), with_ended=True)
    title, day = f"{title} for {holder_of(chosen) if chosen else 'the whole gateway'}", today()
    form, context = bind(request, kind, id=services.new_id(), day=day, first=day, last=day), dict[str, Any]()
    if form.is_valid():
        terms = form.terms(scope)
        digest = hashlib.sha256(repr(terms).encode()).hexdigest()
        is_confirmed = request.POST.get("confirmed") == digest
        if is_confirmed and Adjustment.objects.filter(correction=terms.id).exists():
            return done(request, "This adjustment has been made already.", url("adjustment", terms.id))
        with errors_on(
            form, {"from": "first", "to": "last", "amount": "size", "gpu_hours": "size", "id": ""}
        ):
            summary = (services.adjust if is_confirmed else services.preview)(request.actor, terms)
            if is_confirmed and summary.lines:
                return done(request, "The adjustment is made.", url("adjustment", terms.id))
            context = {"summary": summary, "lines": summary.lines[:SHOWN_LINES], "digest": digest}
    header = PageHeader(title, note, breadcrumbs=_breadcrumbs())
    has_prices = any(form[name].value() for name in form.advanced)
    return show(
        request,
        "new-adjustment",
        header,
        400 if form.errors else 200,
        form=form,
        has_prices=has_prices,
        **context,
    )


def _breadcrumbs() -> list[PageLink]:
    return [PageLink("Statements", url("statements")), PageLink("Adjustments", url("adjustments"))]
