"""How full budgets are, and which of them still limit anyone."""

from datetime import datetime, timedelta

from django.db.models import BigIntegerField, Case, CharField, Exists, F, OuterRef, Q, Value, When
from django.db.models.functions import Concat

from accounts.models import Project
from budgets.models import Budget, ScopeKind

# A budget this full is near its end.
NEARLY_SPENT = 0.9
GRANT_NOTICE = timedelta(days=14)


def limit_in_sql(now: datetime) -> Case:
    raised = When(increase_expires_at__gt=now, then=F("max_cost") + F("increase"))
    return Case(raised, default=F("max_cost"), output_field=BigIntegerField())


def scope_in_service(now: datetime) -> Q:
    """Not so for what is disabled or deactivated, nor for a key that is revoked or has expired."""
    scope = Concat(Value("project:"), "team__name", Value("/"), "name", output_field=CharField())
    disabled_projects = Project.objects.filter(team=OuterRef("team"), disabled_at__isnull=False)
    return (
        Q(org__disabled_at=None, team__disabled_at=None, user__disabled_at=None, user__deactivated_at=None)
        & Q(key__revoked_at=None)
        & (Q(key__expires_at=None) | Q(key__expires_at__gt=now))
        & (
            ~Q(kind=ScopeKind.PROJECT)
            | ~Q(Exists(disabled_projects.alias(scope=scope).filter(scope=OuterRef("scope"))))
        )
    )


def is_expiring(budget: Budget) -> bool:
    """Whether a grant from `with_spend` ends soon. A short one does so only in its last quarter."""
    if not (budget.starts_at and budget.ends_at):
        return False
    notice = min(GRANT_NOTICE, (budget.ends_at - budget.starts_at) / 4)
    return timedelta(0) < budget.ends_at - budget.as_of <= notice
