"""What the overview says about budgets: those that refuse the reader, requests, and those that run out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

from django.db.models import Q
from django.utils import timezone

from accounts.actor import Actor
from budgets.admins import authority_of, authority_to_raise
from budgets.asking.services import requests_seen_by
from budgets.fullness import GRANT_NOTICE, NEARLY_SPENT, is_expiring, scope_in_service
from budgets.models import Budget, BudgetRequest, RequestState, ScopeKind
from budgets.reports.scope_spend import budgets_with_spend
from budgets.wording import holder_of, in_hours, local_time, title_of
from llmflow.console import lookups
from llmflow.console.ui.dialogs import counted
from llmflow.console.ui.gauges import BudgetGauge, gauges_of
from llmflow.console.ui.links import url, url_of
from llmflow.console.ui.refusals import has_ended, own_budgets, refusers, ways_to_raise, why_refused
from llmflow.console.ui.template_filters import soon
from llmflow.console.ui.warnings import OverviewWarning

# This many of the fullest that have something left are examined, of shared budgets and again of the others.
EXAMINED = 25
# More than this many of a kind share one line.
LISTED = 3
ANSWERS_SHOWN_FOR = timedelta(days=7)
MAX_REQUESTS = 500

_PLURALS: dict[str, str] = {
    ScopeKind.ORG: "organisations",
    ScopeKind.TEAM: "teams",
    ScopeKind.PROJECT: "projects",
    ScopeKind.USER: "people",
    ScopeKind.KEY: "keys",
    ScopeKind.TAG: "tags",
}
_RANKED_FIELDS = ("id", "kind", "scope", "model", "period", "starts_at", "ends_at")
_LIMIT_FIELDS = ("max_cost", "increase", "increase_expires_at")


class BudgetNews(NamedTuple):
    # What concerns the reader in person, which goes above all else.
    personal: list[OverviewWarning]
    warnings: list[OverviewWarning]
    # The fullest first.
    gauges: list[BudgetGauge]


def budget_news(actor: Actor) -> BudgetNews:
    everything = _outlines(actor)
    empty = defaultdict(list)
    for budget in refusers(everything):
        if budget.effective_limit and budget.resets_at > budget.as_of - GRANT_NOTICE:
            empty[budget.kind].append(budget)
    listed = {budget.pk for alike in empty.values() if len(alike) <= LISTED for budget in alike}
    open_ones = sorted(filter(_has_room, everything), key=_fullness, reverse=True)
    shared = [budget for budget in open_ones if budget.kind in (ScopeKind.ORG, ScopeKind.TEAM)]
    expiring = [budget for budget in open_ones if is_expiring(budget)]
    examined = {budget.pk for some in (open_ones, shared, expiring) for budget in some[:EXAMINED]}
    gauges = gauges_of(actor, lookups.budgets(actor).filter(pk__in=listed | examined))
    gauges.sort(key=lambda gauge: (-_fullness(gauge.budget), gauge.budget.pk))

    # A model that is barred on purpose is no news, while being barred from all of them is.
    own = [budget for budget in refusers(own_budgets(actor)) if budget.effective_limit or not budget.model]
    unsaid = [gauge for gauge in gauges if gauge.budget not in own]
    warnings = [*(_refusing(gauge.budget) for gauge in unsaid if gauge.budget.pk in listed), *_grouped(empty)]
    warnings += [_forecast(gauge) for gauge in unsaid if gauge.verdict.warning]
    if others := sum(budget.pk not in examined and _fullness(budget) >= NEARLY_SPENT for budget in open_ones):
        title = f"{counted(others, 'more budget is', 'more budgets are')} nearly used up"
        warnings.append(OverviewWarning("warn", title, "", url("budgets", state="nearly")))
    return BudgetNews([*_refusals_of(actor, own), *_requests(actor)], warnings, gauges)


def _outlines(actor: Actor) -> list[Budget]:
    """Every budget in service that the actor may read, with just enough to rank it."""
    now = timezone.now()
    found = budgets_with_spend(actor).filter(scope_in_service(now)).exclude(kind=ScopeKind.MEMBERS)
    outlines: list[Budget] = []
    # Most budgets are untouched, and building thousands of objects would take longer than the query.
    for row in found.values(*_RANKED_FIELDS, *_LIMIT_FIELDS, "spent"):
        if (spent := row.pop("spent")) or row["ends_at"] or len(outlines) < EXAMINED:
            outlines.append(budget := Budget(**row))
            budget.spent, budget.as_of = spent, now
    return outlines


def _has_room(budget: Budget) -> bool:
    is_in_force = not budget.is_grant or budget.is_in_force_at(budget.as_of.timestamp())
    return is_in_force and budget.spent < budget.effective_limit > 0


def _fullness(budget: Budget) -> float:
    return budget.spent / (budget.effective_limit or 1)


def _name(budget: Budget) -> str:
    name = holder_of(budget) + (budget.model and f" on {budget.model}")
    # A person's name is spelt as they spell it.
    return name if budget.user_id else name[0].upper() + name[1:]


def _refusing(budget: Budget) -> OverviewWarning:
    if budget.is_grant:
        title = f"{_name(budget)} has no grant to spend from"
        return OverviewWarning("bad", title, f"{budget.label}: {why_refused(budget)}", url_of(budget))
    detail = f"Calls are refused until it resets {soon(budget.resets_at)}."
    whose = "their" if budget.user_id else "its"
    return OverviewWarning("bad", f"{_name(budget)} has used up {whose} budget", detail, url_of(budget))


def _grouped(empty: dict[str, list[Budget]]) -> Iterator[OverviewWarning]:
    for kind, alike in empty.items():
        if len(alike) > LISTED:
            title = f"{len(alike):,} budgets of {_PLURALS[kind]} have nothing left"
            yield OverviewWarning(
                "bad", title, "Their calls are refused.", url("budgets", kind=kind, state="empty")
            )


def _forecast(gauge: BudgetGauge) -> OverviewWarning:
    budget = gauge.budget
    which = budget.label and f"{budget.label}: "
    rate = "At the present rate. " if gauge.runs_out_at else ""
    detail = f"{which}{rate}It {'ends' if budget.is_grant else 'resets'} {soon(budget.resets_at)}."
    return OverviewWarning("warn", f"{_name(budget)} {gauge.verdict.warning}", detail, url_of(budget))


def _refusals_of(actor: Actor, budgets: Sequence[Budget]) -> Iterator[OverviewWarning]:
    shown = budgets[:LISTED]
    for budget, way in zip(shown, ways_to_raise(actor, shown), strict=True):
        remedy = "You may raise it." if way.may_raise else f"Ask {way.whom_to_ask} for more."
        if has_ended(budget):
            remedy = "You may add one." if way.may_raise else f"Ask {way.whom_to_ask} for a new one."
        yield OverviewWarning(
            "bad",
            f"Your calls are refused by {title_of(budget)}",
            f"{why_refused(budget)} {remedy}",
            url_of(budget) if way.may_raise else url("ask"),
        )
    if others := len(budgets) - len(shown):
        title = f"{counted(others, 'more budget refuses', 'more budgets refuse')} your calls"
        yield OverviewWarning("bad", title, "", url("ask"))


def _requests(actor: Actor) -> Iterator[OverviewWarning]:
    now = timezone.now()
    wanted = Q(outcome="", expires_at__gt=now)
    if actor.user:
        wanted |= Q(asked_by=actor.user, decided_at__gt=now - ANSWERS_SHOWN_FOR)
    found = list(requests_seen_by(actor).filter(wanted).order_by("-asked_at")[:MAX_REQUESTS])
    latest_own = {asked.budget_id: asked for asked in reversed(found) if asked.asked_by == actor.user}
    yield from (_own(asked) for asked in latest_own.values() if asked.state != RequestState.WITHDRAWN)
    waiting = [asked for asked in found if asked.state == RequestState.WAITING]
    needed = authority_to_raise([asked.budget for asked in waiting])
    theirs = [asked for asked in waiting if authority_of(actor, asked.budget) >= needed[asked.budget_id]]
    if len(theirs) > LISTED:
        title = f"{len(theirs)} requests for more wait for an answer"
        yield OverviewWarning("warn", title, "You may decide them.", url("budget-requests", state="waiting"))
        return
    for asked in theirs:
        title = f"{asked.asked_by} asks for {in_hours(asked.amount)} more"
        detail = f"On {title_of(asked.budget)}. Approve or decline it."
        yield OverviewWarning("warn", title, detail, url("budget-request", asked.pk))


def _own(asked: BudgetRequest) -> OverviewWarning:
    title, page = title_of(asked.budget), url("budget-request", asked.pk)
    if asked.approved_amount and asked.approved_until:
        detail = (
            f"{in_hours(asked.approved_amount)} more on {title}, until {local_time(asked.approved_until)}."
        )
        return OverviewWarning("good", "Your request for more is approved", detail, page)
    detail = f"{in_hours(asked.amount)} more on {title}."
    return OverviewWarning("warn", f"Your request for more is {asked.state}", detail, page)
