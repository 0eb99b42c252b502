"""What the overview says about budgets: those that refuse the reader, requests, and those that run out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import Q
from django.utils import timezone

from accounts.actor import Actor
from budgets.admins import authority_of, authority_to_raise
from budgets.asking.services import requests_seen_by
from budgets.fullness import GRANT_NOTICE, NEARLY_SPENT, is_expiring, limit_in_sql, scope_in_service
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


class BudgetNews(NamedTuple):
    # What concerns the reader in person, which goes above all else.
    personal: list[OverviewWarning]
    warnings: list[OverviewWarning]
    # The fullest first.
    gauges: list[BudgetGauge]


class _Outline(NamedTuple):
    """Enough of a budget to rank it. Thousands of whole ones would take longer to build than to read."""

    pk: int
    kind: str
    scope: str
    model: str
    starts_at: datetime | None
    ends_at: datetime | None
    limit: int
    spent: int

    def as_grant(self, now: datetime) -> Budget:
        dates = {"starts_at": self.starts_at, "ends_at": self.ends_at}
        grant = Budget(
            pk=self.pk, kind=self.kind, scope=self.scope, model=self.model, max_cost=self.limit, **dates
        )
        grant.spent, grant.as_of = self.spent, now
        return grant


def budget_news(actor: Actor) -> BudgetNews:
    now = timezone.now()
    outlines = _outlines(actor, now)
    grants = [outline.as_grant(now) for outline in outlines if outline.ends_at]
    empty = _empty_by_kind(outlines, grants)
    listed = {pk for alike in empty.values() if len(alike) <= LISTED for pk in alike}
    dormant = {grant.pk for grant in grants if not grant.is_in_force_at(now.timestamp())}
    open_ones = [each for each in outlines if each.spent < each.limit and each.pk not in dormant]
    open_ones.sort(key=lambda each: each.spent / each.limit, reverse=True)
    shared = [each for each in open_ones if each.kind in (ScopeKind.ORG, ScopeKind.TEAM)]
    expiring = [grant for grant in grants if is_expiring(grant) and grant.spent < grant.max_cost]
    examined = {each.pk for each in open_ones[:EXAMINED] + shared[:EXAMINED]}
    examined |= {grant.pk for grant in expiring[:EXAMINED]}
    gauges = gauges_of(actor, lookups.for_gauges(Budget.objects.filter(pk__in=listed | examined)))
    gauges.sort(key=lambda gauge: (-_fullness(gauge.budget), gauge.budget.pk))
    # A gauge also counts the calls whose records are yet to be stored.
    listed |= {each.pk for gauge in gauges if not (each := gauge.budget).is_grant and _fullness(each) >= 1}

    # A model that is barred on purpose is no news, while being barred from all of them is.
    own = [budget for budget in refusers(own_budgets(actor)) if budget.effective_limit or not budget.model]
    unsaid = [gauge for gauge in gauges if gauge.budget not in own]
    warnings = [*(_refusing(gauge.budget) for gauge in unsaid if gauge.budget.pk in listed), *_grouped(empty)]
    warnings += [_forecast(gauge) for gauge in unsaid if gauge.verdict.warning]
    if others := sum(
        each.pk not in examined and each.spent >= NEARLY_SPENT * each.limit for each in open_ones
    ):
        title = f"{counted(others, 'more budget is', 'more budgets are')} nearly used up"
        warnings.append(OverviewWarning("warn", title, "", url("budgets", state="nearly")))
    return BudgetNews([*_refusals_of(actor, own), *_requests(actor)], warnings, gauges)


def _outlines(actor: Actor, now: datetime) -> list[_Outline]:
    """Every budget in service that the actor may read, but for those that bar a scope."""
    found = budgets_with_spend(actor).filter(scope_in_service(now)).exclude(kind=ScopeKind.MEMBERS)
    limit = {"limit": limit_in_sql(now)}
    outlines = map(_Outline._make, found.annotate(**limit).values_list(*_Outline._fields))
    return [outline for outline in outlines if outline.limit]


def _empty_by_kind(outlines: list[_Outline], grants: list[Budget]) -> dict[str, list[int]]:
    """The budgets that refuse calls. A scope whose last grant ended long ago is no news."""
    empty = defaultdict(list)
    for outline in outlines:
        if not outline.ends_at and outline.spent >= outline.limit:
            empty[outline.kind].append(outline.pk)
    for grant in refusers(grants):
        if grant.resets_at > grant.as_of - GRANT_NOTICE:
            empty[grant.kind].append(grant.pk)
    return empty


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


def _grouped(empty: dict[str, list[int]]) -> Iterator[OverviewWarning]:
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
    waiting = [
        asked for asked in found if asked.state == RequestState.WAITING and asked.asked_by != actor.user
    ]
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
