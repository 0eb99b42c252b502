"""What has been spent from budgets in this hour and the one before, which shows a sudden change."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from django.db.models import Q, Sum

from accounts.models import Names
from budgets.models import Budget, Rollup, ScopeKind, Span, TeamRollup
from budgets.periods import HOUR, as_datetime, window_of


class RecentSpend(NamedTuple):
    cost: int = 0
    seconds: float = HOUR


def recent_spend(budgets: Sequence[Budget], now: datetime, names: Names) -> list[RecentSpend]:
    """At most two queries, however many budgets there are."""
    if not budgets:
        return []
    since = as_datetime(window_of("hour", now.timestamp()).start - HOUR)
    costs: dict[str, Counter[tuple[str, str]]] = {budget.scope: Counter() for budget in budgets}
    for scope, model, grant, cost in _costs(budgets, Q(span=Span.HOUR, start__range=(since, now)), names):
        if scope in costs:
            costs[scope][names.current("model", model), grant] += cost
    return [
        RecentSpend(
            sum(
                cost
                for (model, grant), cost in costs[budget.scope].items()
                if budget.model in ("", model) and (not budget.is_grant or grant == budget.label)
            ),
            (now - since).total_seconds(),
        )
        for budget in budgets
    ]


def _costs(budgets: Sequence[Budget], hours: Q, names: Names) -> Iterator[tuple[str, str, str, int]]:
    """Each scope's costs, by model and grant."""
    keys, people = (
        {getattr(budget, field) for budget in budgets} - {None} for field in ("key_id", "user_id")
    )
    personal = Rollup.objects.filter(hours, Q(key__in=keys) | Q(user_id__in=people))
    for key, team, person, model, grant, cost in personal.values_list(
        "key", "team", "user_id", "model", "grant"
    ).annotate(Sum("cost")):
        yield f"key:{key}", model, grant, cost
        yield f"user:{names.current('team', team)}/{person}", model, grant, cost
    if all(budget.kind in (ScopeKind.KEY, ScopeKind.USER) for budget in budgets):
        return
    shared = TeamRollup.objects.filter(hours).values_list("org", "team", "project", "tags", "model", "grant")
    for org, team, project, tags, model, grant, cost in shared.annotate(Sum("cost")):
        team = names.current("team", team)
        scopes = [f"org:{names.current('org', org)}", f"team:{team}", f"project:{team}/{project}"]
        for scope in [*scopes, *(f"tag:{tag}" for tag in tags.split(","))]:
            yield scope, model, grant, cost
