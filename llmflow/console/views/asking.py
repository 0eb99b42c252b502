"""Asking for more on a budget, the requests that follow, and each person's choice of alerts."""

from django import forms
from django.core.exceptions import ValidationError
from django.http import HttpResponse

from accounts import mail, rights
from accounts.actor import Actor
from accounts.models import Address
from budgets.alerts import recipients
from budgets.asking import services
from budgets.asking.reach import known_to, may_ask
from budgets.models import Budget, BudgetRequest, MutedAlert, RequestState
from budgets.models.asking import MAX_TEXT_LENGTH
from budgets.wording import in_hours, local_time, title_of
from llmflow.console import lookups
from llmflow.console.ui.budget_forms import (
    DAY_FIELDS,
    PricedForm,
    about_last_day,
    day_field,
    end_of,
    last_day_before,
    written,
)
from llmflow.console.ui.dialogs import ask, bind, done, errors_on
from llmflow.console.ui.forms import Form, GpuHoursField, SearchForm
from llmflow.console.ui.gauges import gauges_of
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, page, paged, show
from llmflow.console.ui.refusals import has_ended, own_budgets, refusers, ways_to_raise, why_refused


def _text_field(label: str, *, required: bool) -> forms.CharField:
    # A browser counts a line break as one character and sends two, so the service checks the length.
    widget = forms.Textarea({"rows": 3, "maxlength": MAX_TEXT_LENGTH})
    return forms.CharField(label=label, widget=widget, required=required)


class AskForm(PricedForm):
    amount = GpuHoursField("Extra")
    last_day = day_field("Needed until")
    reason = _text_field("Reason", required=True)


class AnswerForm(PricedForm):
    # Declining needs neither.
    amount = GpuHoursField("Extra", required=False, help_text="You may give less or more than was asked for.")
    last_day = day_field("Last day", required=False)
    answer = _text_field("Answer", required=False)


class RequestSearch(SearchForm):
    state = forms.ChoiceField(choices=[("", "Any"), *RequestState.choices], required=False)
    hint = "Person, team or label"


class AlertsForm(Form):
    topics = forms.MultipleChoiceField(
        label="Mail me when", choices=MutedAlert.Topic, widget=forms.CheckboxSelectMultiple, required=False
    )


@page
def own(request: PageRequest) -> HttpResponse:
    actor = request.actor
    budgets = [gauge.budget for gauge in gauges_of(actor, own_budgets(actor))]
    refusing = refusers(budgets)
    shown = refusing + [budget for budget in budgets if budget not in refusing and not has_ended(budget)]
    waiting = BudgetRequest.objects.in_state(RequestState.WAITING).filter(asked_by=actor.user)
    asked = dict(waiting.values_list("budget", "pk"))
    rows = [
        {
            "budget": budget,
            "refusal": why_refused(budget) if budget in refusing else "",
            "has_ended": has_ended(budget),
            "way": way,
            "asked": asked.get(budget.pk),
        }
        for budget, way in zip(shown, ways_to_raise(actor, shown), strict=True)
    ]
    header = PageHeader("Ask for more", "The budgets that your calls must pass", breadcrumbs=[_to_budgets()])
    return show(request, "own-budgets", header, rows=rows)


@page
def ask_for_more(request: PageRequest, number: int) -> HttpResponse:
    actor = request.actor
    budget = lookups.one_of(lookups.for_gauges(known_to(actor)), pk=number)
    rights.require(may_ask(actor, budget), "ask for more on this budget")
    (way,) = ways_to_raise(actor, [budget])
    form = bind(request, AskForm, last_day=last_day_before(budget.resets_at))
    form.fields["last_day"].help_text = about_last_day(budget)
    if form.is_valid():
        with errors_on(form, DAY_FIELDS):
            given = form.cleaned_data
            until = end_of(given["last_day"], budget.resets_at)
            asked = services.ask(
                actor, budget, amount=given["amount"], reason=given["reason"], expires_at=until
            )
            return done(
                request, f"Your request has gone to {way.whom_to_ask}.", url("budget-request", asked.pk)
            )
    note = f"On {title_of(budget)}. It goes to {way.whom_to_ask}."
    visible = gauges_of(actor, lookups.budgets(actor).filter(pk=budget.pk))
    return ask(request, form, "Ask for more", _to_budgets(), "Send request", note, standing=visible)


@page
def budget_requests(request: PageRequest) -> HttpResponse:
    form = RequestSearch(request.GET)
    visible = services.requests_seen_by(request.actor).order_by("-asked_at", "pk")
    found = form.narrow(visible, "asked_by__name", "budget__team__name", "budget__scope", "budget__label")
    if state := form.cleaned_data.get("state"):
        found = found.in_state(state)  # type: ignore[attr-defined]
    header = PageHeader("Requests for more", "The newest first", breadcrumbs=[_to_budgets()])
    return show(request, "budget-requests", header, form=form, listing=paged(request, found))


@page
def budget_request(request: PageRequest, name: str) -> HttpResponse:
    actor = request.actor
    asked = lookups.one_of(services.requests_seen_by(actor), pk=name)
    budget = lookups.one_of(lookups.for_gauges(Budget.objects.all()), pk=asked.budget_id)
    extra = budget.effective_limit - budget.max_cost
    standing_end = budget.increase_expires_at if extra else None
    ends = standing_end or asked.expires_at
    form = bind(request, AnswerForm, amount=written(asked.amount), last_day=last_day_before(ends))
    form.fields["last_day"].help_text = about_last_day(budget)
    if standing_end:
        form.fields["last_day"].help_text = (
            f"It is raised by {in_hours(extra)} until {local_time(standing_end)} already. "
            "This is added to that, and the day holds for both."
        )
    if form.is_valid():
        with errors_on(form, DAY_FIELDS):
            return done(
                request, _answer(actor, asked, budget, request.POST.get("decision"), form), request.path
            )
    (way,) = ways_to_raise(actor, [budget])
    is_waiting = asked.state == RequestState.WAITING
    trail = [_to_budgets(), PageLink("Requests for more", url("budget-requests"))]
    return show(
        request,
        "budget-request",
        PageHeader(f"{asked.asked_by} asks for more", f"On {title_of(budget)}", breadcrumbs=trail),
        400 if form.errors else 200,
        asked=asked,
        form=form,
        way=way,
        may_decide=is_waiting and way.may_raise and asked.asked_by != actor.user,
        may_withdraw=is_waiting and asked.asked_by == actor.user,
        gauges=gauges_of(actor, lookups.budgets(actor).filter(pk=budget.pk)),
    )


@page
def alerts(request: PageRequest) -> HttpResponse:
    user = request.actor.user
    rights.require(user is not None, "choose alerts without an account")
    assert user
    form = bind(request, AlertsForm, topics=recipients.topics_of(user))
    if form.is_valid():
        recipients.choose_topics(user, form.cleaned_data["topics"])
        return done(request, "Your alerts are saved.", url("alerts"))
    if not mail.is_set_up():
        note = "This gateway has no mail relay, so none is sent. The overview shows the same."
    elif address := Address.objects.of([user]).get(user.pk):
        note = f"They go to {address}, for your own budgets and those in your care."
    else:
        note = "The gateway knows no address of yours, so none is sent. The overview shows the same."
    return ask(request, form, "Your alerts", _to_budgets(), "Save", note)


def _answer(
    actor: Actor, asked: BudgetRequest, budget: Budget, decision: str | None, form: AnswerForm
) -> str:
    given = form.cleaned_data
    if decision == "withdraw":
        services.withdraw(actor, asked)
        return "Your request is withdrawn."
    if decision == "decline":
        services.decline(actor, asked, answer=given["answer"])
        return "The request is declined."
    if decision != "approve":
        raise ValidationError("Choose Approve or Decline.")
    known_ends = (
        budget.increase_expires_at if budget.effective_limit > budget.max_cost else None,
        asked.expires_at,
    )
    until = given["last_day"] and end_of(given["last_day"], *known_ends, budget.resets_at)
    services.approve(actor, asked, amount=given["amount"], expires_at=until, answer=given["answer"])
    limit = budget.effective_limit + (asked.approved_amount or 0)
    still = " More than that is spent already, so calls are still refused." if budget.spent >= limit else ""
    return f"The request is approved. The limit is now {in_hours(limit)}.{still}"


def _to_budgets() -> PageLink:
    return PageLink("Budgets", url("budgets"))
