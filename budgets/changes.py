"""Which budgets have changed. The audit log tells, since it numbers changes in the order of their commits."""

from typing import NamedTuple

from django.db.models import Max, Q

from accounts.models import AuditEntry, Names
from budgets.models import Budget


class Changes(NamedTuple):
    # The number of the last audit entry that was looked at.
    latest: int
    scopes: set[str]
    names: Names


def latest_change() -> int:
    return int(AuditEntry.objects.aggregate(latest=Max("number", default=0))["latest"])


def changes_since(seen: int) -> Changes:
    latest = latest_change()
    scopes: set[str] = set()
    is_adjusted = False
    # A person's budget is known by their name.
    matters = Q(action__startswith="budget.") | Q(action__startswith="adjustment.") | Q(action="user.renamed")
    entries = AuditEntry.objects.filter(matters, number__gt=seen, number__lte=latest)
    for action, before, after in entries.values_list("action", "before", "after"):
        values = after or before or {}
        if action == "user.renamed":
            scopes.update(Budget.objects.filter(user__name=values["name"]).values_list("scope", flat=True))
        elif action.startswith("adjustment."):
            is_adjusted = True
        elif scope := values.get("scope"):
            scopes.add(scope)
    # One correction can reach any number of scopes, and a default reaches all of its copies.
    reached = Budget.objects.all() if is_adjusted else Budget.objects.under_defaults(scopes)
    scopes.update(reached.values_list("scope", flat=True))
    return Changes(latest, scopes, Names.load())
