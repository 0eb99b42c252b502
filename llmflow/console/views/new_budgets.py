"""The dialogs for a new budget or grant."""

from django import forms
from django.core.exceptions import ValidationError
from django.http import HttpResponse
from django.utils import timezone

from accounts import rights
from accounts.actor import Actor
from accounts.models import Organisation
from accounts.services.base import locked_as
from budgets import services
from budgets.models import Budget, ScopeKind
from budgets.periods import local_day
from budgets.wording import holder_of
from llmflow.console import lookups
from llmflow.console.ui.budget_forms import DAY_FIELDS, NewBudget, NewGrant, terms_for_service
from llmflow.console.ui.dialogs import ask, bind, done, errors_on
from llmflow.console.ui.forms import Form
from llmflow.console.ui.gauges import gauges_of
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.pages import PageRequest, page
from llmflow.console.ui.scope_choice import choose_scope, chosen_scope
from proxy import runtime

_OFFERED = ("team", "org", "members", "user", "project", "key", "tag")


def settable_kinds(actor: Actor) -> list[ScopeKind]:
    return [ScopeKind(kind) for kind in _OFFERED if rights.may_set_budget_somewhere(actor, kind)]


@page
def new_budget(request: PageRequest) -> HttpResponse:
    return _new(
        request, NewBudget, "Set a budget", "Set budget", "What this period has spent already counts."
    )


@page
def new_grant(request: PageRequest) -> HttpResponse:
    note = "From now on, its calls are refused whenever no grant in force has anything left."
    return _new(request, NewGrant, "Add a grant", "Add grant", note)


def _new(request: PageRequest, terms: type[Form], title: str, button: str, note: str) -> HttpResponse:
    actor = request.actor
    rights.require(bool(settable_kinds(actor)), "set budgets")
    under = PageLink("Budgets", url("budgets"))
    if not (draft := chosen_scope(request)):
        return choose_scope(request, title, settable_kinds(actor), [under])
    form = bind(request, terms, first_day=local_day(timezone.now().timestamp()))
    models = ((name, name) for name in runtime.gateway().catalogue.models)
    form.choose_from("model", [("", "All models together"), *models])
    if draft.kind == ScopeKind.TAG:
        _offer_organisations(form)
    if form.is_valid():
        with errors_on(form, DAY_FIELDS), locked_as(actor) as actor:
            given = terms_for_service(form.cleaned_data)
            # A person's copy of their team's default is there to be replaced.
            if Budget.objects.filter(
                scope=draft.scope, model=given["model"], label=given["label"], default=None
            ):
                raise ValidationError(
                    {"label": "It has this one already. Edit that, or give this another label."}
                )
            budget = services.set_budget(actor, kind=draft.kind, name=draft.name, **given)
            return done(request, "The grant is added." if budget.is_grant else "The budget is set.", budget)
    if draft.kind == ScopeKind.MEMBERS:
        note = f"Each gets this much, newcomers too, unless they have a budget of their own. {note}"
    standing = gauges_of(actor, lookups.budgets(request.actor).filter(scope=draft.scope).order_by("pk"))
    return ask(request, form, f"{title} for {holder_of(draft)}", under, button, note, standing=standing)


def _offer_organisations(form: Form) -> None:
    names = Organisation.objects.filter(disabled_at=None).order_by("name").values_list("name", flat=True)
    form.fields["org"] = forms.TypedChoiceField(
        label="Whose keys may use the tag",
        choices=[("", "As now"), ("*", "Any organisation's"), *((name, name) for name in names)],
        coerce=lambda name: name.strip("*"),
        empty_value=None,
        required=False,
    )
