"""Which budgets a person is under, and so may ask to have raised."""

from datetime import timedelta

from django.db.models import Q
from django.utils import timezone

from accounts.actor import Actor
from accounts.models import Key, Team
from accounts.roles import Role
from budgets.admins import RELATED, authority_of, may_raise
from budgets.models import Budget, ScopeKind, UsageRecord
from budgets.models.budgets import BudgetQuerySet

# Refusals of this age show what no key or role does: a tag that a client chose, or a front end's team.
RECENT_REFUSALS = timedelta(days=1)


def budgets_over(actor: Actor) -> BudgetQuerySet:
    """Those that the actor's own calls must pass. They may not read the amounts of them all."""
    if not (user := actor.user):
        return Budget.objects.none()
    keys = Key.objects.live().filter(owner=user)
    refused = UsageRecord.objects.filter(
        user_id=user.pk, finished_at__gte=timezone.now() - RECENT_REFUSALS, error_code="insufficient_quota"
    )
    names, scopes = set(actor.teams_as(Role.MEMBER, Role.TEAM_ADMIN)), set()
    for team, project, tags in keys.values_list("team__name", "project__name", "tags").distinct():
        names.add(team)
        scopes |= {f"tag:{tag}" for tag in tags} | ({f"project:{team}/{project}"} if project else set())
    for team, joined in refused.values_list("team", "tags").distinct():
        names.add(team)
        scopes |= {f"tag:{tag}" for tag in joined.split(",") if tag}
    teams = Team.objects.filter(name__in=names)
    over = (
        Q(kind=ScopeKind.ORG, org__in=teams.values("org"))
        | Q(kind=ScopeKind.TEAM, team__in=teams)
        | Q(user=user, team__in=teams)
        | Q(key__in=keys)
        # A tag that belongs to another organisation refuses the call before its budget is looked at.
        | Q(Q(org=None) | Q(org__in=teams.values("org")), scope__in=scopes)
    )
    return Budget.objects.filter(over).select_related(*RELATED)


def known_to(actor: Actor) -> BudgetQuerySet:
    """The budgets that the actor is under or may read."""
    over, visible = (found.values("pk") for found in (budgets_over(actor), Budget.objects.visible_to(actor)))
    return Budget.objects.filter(Q(pk__in=over) | Q(pk__in=visible)).select_related(*RELATED)


def may_ask(actor: Actor, budget: Budget) -> bool:
    """An admin may also ask for a budget in their care that they cannot raise themselves."""
    if not actor.user or budget.kind == ScopeKind.MEMBERS or may_raise(actor, budget):
        return False
    return bool(authority_of(actor, budget)) or budgets_over(actor).filter(pk=budget.pk).exists()
