"""The list of budgets, one budget's page, and the dialogs that change budgets."""

from typing import Any

from django import forms
from django.db.models import Q
from django.http import HttpResponse

from accounts import rights
from accounts.actor import Actor
from accounts.services import bounds
from budgets import services
from budgets.models import Budget, Period, ScopeKind
from budgets.money import gpu_hours
from llmflow.console import lookups
from llmflow.console.ui.dialogs import ask, bind, done, errors_on
from llmflow.console.ui.forms import Form, GpuHoursField, SearchForm, UtcTimeField
from llmflow.console.ui.gauges import fullest_first, gauges_of
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader, header_of
from llmflow.console.ui.pages import PageRequest, page, paged, show
from proxy import runtime

PER_PAGE = 24


class BudgetSearch(SearchForm):
    kind = forms.ChoiceField(label="On", choices=[("", "Anything"), *ScopeKind.choices], required=False)
    hint = "Name or model"

    def condition(self) -> Q:
        return Q(kind=kind) if (kind := self.cleaned_data["kind"]) else Q()


class TermsForm(Form):
    max_cost = GpuHoursField("Limit", help_text="Calls are refused once this much is spent.")
    period = forms.ChoiceField(
        label="For each", choices=Period, initial=Period.MONTH, help_text="In UTC. A week starts on Monday."
    )
    soft_limit = GpuHoursField(
        "Soft limit", required=False, help_text="Passing it sends an alert, and no more."
    )

    def clean(self) -> None:
        limit, soft = self.cleaned_data.get("max_cost"), self.cleaned_data.get("soft_limit")
        if limit is not None and soft and soft > limit:
            self.add_error("soft_limit", "It may not be above the limit.")


class BudgetForm(TermsForm):
    kind = forms.ChoiceField(label="Applies to")
    name = forms.CharField(
        max_length=200, help_text="Write a project as team/project, a person as team/person, a key as its ID."
    )
    model = forms.ChoiceField(required=False)

    field_order = ["kind", "name", "model"]


class IncreaseForm(Form):
    amount = GpuHoursField("Extra", help_text="It replaces any earlier increase, and 0 takes that back.")
    expires_at = UtcTimeField(
        "Until", help_text="Within a year. It carries on into later periods until then."
    )


def settable_kinds(actor: Actor) -> list[ScopeKind]:
    offered = (ScopeKind.TEAM, ScopeKind.ORG, ScopeKind.PROJECT, ScopeKind.USER, ScopeKind.KEY, ScopeKind.TAG)
    return [kind for kind in offered if rights.may_set_budget_somewhere(actor, kind)]


@page
def budgets(request: PageRequest) -> HttpResponse:
    actor, form = request.actor, BudgetSearch(request.GET)
    found = form.narrow(fullest_first(lookups.budgets(actor)), "scope", "model", "user__name", "key__name")
    listing = paged(request, found, PER_PAGE)
    actions = [PageLink("Set a budget", url("new-budget"), "primary")] * bool(settable_kinds(actor))
    header = PageHeader("Budgets", "In GPU-hours, the fullest first", actions=actions)
    return show(request, "budgets", header, form=form, listing=listing, gauges=gauges_of(actor, listing))


@page
def budget_detail(request: PageRequest, budget: Budget) -> HttpResponse:
    (gauge,) = gauges_of(request.actor, [budget])
    header = header_of(request.actor, budget)
    usage_url, bound = _usage_against(budget), _bound_on(request.actor, budget)
    return show(request, "budget", header, budget=budget, gauge=gauge, usage_url=usage_url, bound=bound)


@page
def new_budget(request: PageRequest) -> HttpResponse:
    kinds = settable_kinds(request.actor)
    rights.require(bool(kinds), "set budgets")
    form = bind(request, BudgetForm, kind=request.GET.get("kind"), name=request.GET.get("name"))
    form.choose_from("kind", [(kind.value, kind.label) for kind in kinds])
    form.choose_from(
        "model", [("", "All models together"), *((name, name) for name in runtime.gateway().catalogue.models)]
    )
    if form.is_valid():
        with errors_on(form, denied="name"):
            return done(
                request, "The budget is set.", services.set_budget(request.actor, **form.cleaned_data)
            )
    note = "It replaces any budget on the same name and model. What this period has spent already counts."
    return ask(request, form, "Set a budget", PageLink("Budgets", url("budgets")), "Set budget", note)


@page
def edit_budget(request: PageRequest, budget: Budget) -> HttpResponse:
    rights.require(rights.may_set_budget(request.actor, budget.kind, budget.team), "change this budget")
    limit, soft = (f"{gpu_hours(cost or 0).normalize():f}" for cost in (budget.max_cost, budget.soft_limit))
    form = bind(
        request, TermsForm, period=budget.period, max_cost=limit, soft_limit=budget.soft_limit and soft
    )
    if form.is_valid():
        with errors_on(form):
            services.set_budget(request.actor, **_names(budget), **form.cleaned_data)
            return done(request, "The budget is changed.", budget)
    return ask(request, form, "Edit the budget", budget, "Save", _bound_on(request.actor, budget))


@page
def increase_budget(request: PageRequest, budget: Budget) -> HttpResponse:
    rights.require(rights.may_set_budget(request.actor, budget.kind, budget.team), "change this budget")
    form = bind(request, IncreaseForm, expires_at=budget.resets_at)
    if form.is_valid():
        with errors_on(form):
            raised = services.increase_budget(request.actor, **_names(budget), **form.cleaned_data).increase
            return done(request, "The budget is raised." if raised else "The increase is taken back.", budget)
    return ask(request, form, "Raise the budget for a while", budget, "Raise budget", "It applies at once.")


@page
def remove_budget(request: PageRequest, budget: Budget) -> HttpResponse:
    rights.require(rights.may_set_budget(request.actor, budget.kind, budget.team), "change this budget")
    form = bind(request, Form)
    if form.is_valid():
        with errors_on(form):
            services.remove_budget(request.actor, **_names(budget))
            return done(request, "The budget is removed.", url("budgets"))
    effects = [f"Spend of {budget} is capped only by other budgets.", "Its alerts and any increase end."]
    return ask(request, form, "Remove this budget?", budget, "Remove budget", effects=effects)


def _bound_on(actor: Actor, budget: Budget) -> str:
    bound = bounds.above(actor, budget, "limit")
    return f"{bound.describe(services.allowed_by(bound))} You may only set it lower." if bound else ""


def _usage_against(budget: Budget) -> str:
    """The URL of the usage that counts against the budget. Empty for a tag, which is no filter there."""
    if budget.kind == ScopeKind.TAG:
        return ""
    team, _, part = budget.name.rpartition("/")
    group = {"org": "team", "team": "user", "project": "user"}.get(budget.kind, "model")
    narrowed = {"team": team, budget.kind: part, "model": budget.model}
    return url("usage", first=budget.period_start.date(), group=group, **narrowed)


def _names(budget: Budget) -> dict[str, Any]:
    return {"kind": budget.kind, "name": budget.name, "model": budget.model}
