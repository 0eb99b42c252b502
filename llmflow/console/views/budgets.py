"""The list of budgets, one budget's page, and the dialogs that change one."""

from typing import Any

from django import forms
from django.db.models import Q
from django.db.models.functions import Greatest
from django.http import HttpResponse
from django.utils import timezone

from accounts import rights
from accounts.actor import Actor
from accounts.models import Team
from accounts.services.base import locked_as
from budgets import services
from budgets.asking.services import names_of, requests_seen_by
from budgets.fullness import NEARLY_SPENT, limit_in_sql
from budgets.models import Budget, Period, RequestState, ScopeKind
from budgets.periods import local_day
from budgets.wording import holder_of, in_hours, local_time
from llmflow.console import lookups
from llmflow.console.ui import budget_forms
from llmflow.console.ui.budget_forms import DAY_FIELDS, EditBudget, EditGrant, IncreaseForm
from llmflow.console.ui.dialogs import ask, bind, counted, done, errors_on
from llmflow.console.ui.forms import EditForm, Form, SearchForm
from llmflow.console.ui.gauges import fullest_first, gauges_of
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader, header_of
from llmflow.console.ui.pages import PageRequest, page, paged, show
from llmflow.console.views.new_budgets import settable_kinds

PER_PAGE = 24


class BudgetSearch(SearchForm):
    kind = forms.ChoiceField(label="On", choices=[("", "Anything"), *ScopeKind.choices], required=False)
    state = forms.ChoiceField(
        choices={"": "Any", "empty": "Nothing left", "nearly": "Nearly used up", "grants": "Grants"},
        required=False,
    )
    hint = "Name, owner, team, label or model"

    def condition(self) -> Q:
        now = timezone.now()
        limit, live = limit_in_sql(now), Q(is_in_service=True) & ~Q(kind=ScopeKind.MEMBERS)
        states = {
            "": Q(),
            "empty": live & (Q(spent__gte=Greatest(limit, 1)) | Q(ends_at__lte=now) | Q(starts_at__gt=now)),
            "nearly": live & Q(spent__gte=limit * NEARLY_SPENT, spent__lt=limit),
            "grants": Q(period=Period.ONCE),
        }
        kind = self.cleaned_data["kind"]
        return states[self.cleaned_data["state"]] & (Q(kind=kind) if kind else Q())


@page
def budgets(request: PageRequest) -> HttpResponse:
    actor, form = request.actor, BudgetSearch(request.GET)
    columns = ("scope", "model", "label", "team__name", "user__name", "key__name", "key__owner__name")
    listing = paged(request, form.narrow(fullest_first(lookups.budgets(actor)), *columns), PER_PAGE)
    actions = [PageLink("Your alerts", url("alerts")), PageLink("Ask for more", url("ask"))] * bool(
        actor.user
    )
    actions.append(PageLink("Requests for more", url("budget-requests")))
    if settable_kinds(actor):
        actions += [
            PageLink("Add a grant", url("new-grant")),
            PageLink("Set a budget", url("new-budget"), "primary"),
        ]
    header = PageHeader("Budgets", "In GPU-hours, the fullest first", actions=actions)
    return show(request, "budgets", header, form=form, listing=listing, gauges=gauges_of(actor, listing))


@page
def budget_detail(request: PageRequest, budget: Budget) -> HttpResponse:
    actor = request.actor
    (gauge,) = gauges_of(actor, [budget])
    waiting = requests_seen_by(actor).in_state(RequestState.WAITING).filter(budget=budget)
    return show(
        request,
        "budget",
        header_of(actor, budget),
        budget=budget,
        gauge=gauge,
        sees_team=Team.objects.visible_to(actor).filter(pk=budget.team_id or 0).exists(),
        usage_url=_usage_against(budget),
        bound=_bound_on(actor, budget),
        copies=budget.copies.count() if budget.kind == ScopeKind.MEMBERS else None,
        waiting=waiting.order_by("asked_at")[:PER_PAGE],
    )


@page
def edit_budget(request: PageRequest, budget: Budget) -> HttpResponse:
    _require_right(request.actor, budget)
    kind: type[EditForm] = EditGrant if budget.is_grant else EditBudget
    form = bind(request, kind, **budget_forms.terms_in_form(budget))
    if form.is_valid():
        with errors_on(form, DAY_FIELDS), locked_as(request.actor) as actor:
            budget = lookups.budget(actor, budget.pk)
            # Saving would also bind those below to the terms, or part a person from their team's default.
            if not form.changes:
                return done(request, "Nothing is changed.", budget)
            standing = {
                name: form.fields[name].clean(value)
                for name, value in budget_forms.terms_in_form(budget).items()
            }
            terms = budget_forms.terms_for_service(standing | form.changes, budget)
            services.set_budget(actor, **names_of(budget), **terms)
            return done(request, "The budget is changed.", budget)
    note = "Saving gives them a budget of their own in place of the team's default. " * bool(
        budget.default_id
    )
    title = "Edit the grant" if budget.is_grant else "Edit the budget"
    return ask(request, form, title, budget, "Save", note + _bound_on(request.actor, budget))


@page
def increase_budget(request: PageRequest, budget: Budget) -> HttpResponse:
    _require_right(request.actor, budget)
    extra = budget.effective_limit - budget.max_cost
    ends = (budget.increase_expires_at if extra else None) or budget.resets_at
    form = bind(
        request,
        IncreaseForm,
        amount=budget_forms.written(extra or None),
        last_day=budget_forms.last_day_before(ends),
    )
    form.fields["last_day"].help_text = budget_forms.about_last_day(budget)
    if form.is_valid():
        with errors_on(form, DAY_FIELDS):
            given: dict[str, Any] = {
                name: form.fields[name].to_python(value) for name, value in form.initial.items()
            } | form.changes
            until = budget_forms.end_of(given["last_day"], ends, budget.resets_at)
            is_to_the_end = until == budget.resets_at or (budget.is_grant and until > budget.resets_at)
            changed = services.increase_budget(
                request.actor,
                **names_of(budget),
                amount=given["amount"] or 0,
                expires_at=None if is_to_the_end else until,
            )
            return done(request, _increase_in_words(changed), budget)
    note = f"Its limit is {in_hours(budget.max_cost)}."
    if extra:
        note += f" It is raised by {in_hours(extra)} until {local_time(ends)}, which this replaces."
    return ask(request, form, "Raise the budget for a while", budget, "Raise budget", note)


@page
def remove_budget(request: PageRequest, budget: Budget) -> HttpResponse:
    _require_right(request.actor, budget)
    form = bind(request, Form)
    if form.is_valid():
        with errors_on(form):
            services.remove_budget(request.actor, **names_of(budget))
            return done(request, "The budget is removed.", url("budgets"))
    effects = [
        f"The spend of {holder_of(budget)} is capped only by other budgets.",
        "Its alerts, any increase and any request for more end.",
    ]
    if budget.kind == ScopeKind.MEMBERS:
        effects.append(f"It ends for {counted(budget.copies.count(), 'person', 'people')}.")
    return ask(request, form, "Remove this budget?", budget, "Remove budget", effects=effects)


def _require_right(actor: Actor, budget: Budget) -> None:
    rights.require(rights.may_set_budget(actor, budget.kind, budget.team), "change this budget")


def _increase_in_words(budget: Budget) -> str:
    if not budget.increase_expires_at:
        return f"There is no increase. The limit is {in_hours(budget.max_cost)}."
    limit = in_hours(budget.max_cost + budget.increase)
    return f"The limit is now {limit}, until {local_time(budget.increase_expires_at)}."


def _bound_on(actor: Actor, budget: Budget) -> str:
    bound = services.bound_on(actor, budget)
    return f"{bound.describe(services.allowed_by(bound))} You may only set it lower." if bound else ""


def _usage_against(budget: Budget) -> str:
    """The URL of the usage that counts against the budget. Empty where no filter there would select it."""
    if budget.is_grant or budget.kind in (ScopeKind.TAG, ScopeKind.MEMBERS):
        return ""
    team, _, part = budget.name.rpartition("/")
    group = {"org": "team", "team": "user", "project": "user"}.get(budget.kind, "model")
    narrowed = {"team": team, budget.kind: part, "model": budget.model}
    return url("usage", first=local_day(budget.period_start.timestamp()), group=group, **narrowed)
