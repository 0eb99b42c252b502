"""Finds what a URL names among what the actor may see. Anything else is not found, like what never was."""

from typing import Any, TypeVar

from django.db.models import Model, Q, QuerySet
from django.http import Http404

from accounts.actor import Actor, Role
from accounts.models import Key, Organisation, Project, Team, User
from accounts.models.keys import KeyQuerySet
from budgets.models import Budget
from budgets.models.budgets import BudgetQuerySet
from budgets.selectors import standings

M = TypeVar("M", bound=Model)


def one_of(visible: QuerySet[M], **names: Any) -> M:
    if found := visible.filter(**names).first():
        return found
    raise Http404(f"There is no such {visible.model._meta.verbose_name}, or you may not see it.")


def org(actor: Actor, name: str) -> Organisation:
    return one_of(Organisation.objects.visible_to(actor), name=name)


def team(actor: Actor, name: str) -> Team:
    return one_of(Team.objects.visible_to(actor).select_related("org"), name=name)


def project(actor: Actor, team: str, name: str) -> Project:
    visible = Project.objects.visible_to(actor).select_related("team__org")
    return one_of(visible, team__name=team, name=name)


def person(actor: Actor, name: str) -> User:
    return one_of(User.objects.visible_to(actor).named(name))


def key(actor: Actor, name: str) -> Key:
    return one_of(keys(actor), pk=name)


def budget(actor: Actor, number: int) -> Budget:
    return one_of(budgets(actor), pk=number)


def keys(actor: Actor) -> KeyQuerySet:
    return Key.objects.visible_to(actor).select_related("team__org", "project__team", "owner")


def chargeable_keys(actor: Actor) -> KeyQuerySet:
    """A key without an owner is its team's admins' own. Nobody may spend in another person's name.

    A synthetic key is left out: its limits are not stored with it, and so would not apply.
    """
    own = Q(owner=None, team__in=administered_teams(actor))
    live = keys(actor).live().exclude(secret_hash=None)
    return live.filter(own | Q(owner=actor.user) if actor.user else own)


def budgets(actor: Actor) -> BudgetQuerySet:
    return standings(actor).select_related("team__org", "key")


def orgs_for_new_teams(actor: Actor) -> QuerySet[Organisation]:
    """`rights.may_manage_teams` as a query."""
    active = Organisation.objects.visible_to(actor).filter(disabled_at=None).order_by("name")
    return active if actor.is_proxy_admin else active.filter(name__in=actor.orgs_as(Role.ORG_ADMIN))


def teams_for_new_keys(actor: Actor) -> QuerySet[Team]:
    """`rights.may_create_key` as a query."""
    return _teams_held_as(actor, Role.TEAM_ADMIN, Role.MEMBER)


def administered_teams(actor: Actor) -> QuerySet[Team]:
    return _teams_held_as(actor, Role.TEAM_ADMIN)


def _teams_held_as(actor: Actor, *roles: str) -> QuerySet[Team]:
    active = Team.objects.visible_to(actor).filter(disabled_at=None).select_related("org").order_by("name")
    held = Q(name__in=actor.teams_as(*roles)) | Q(org__name__in=actor.orgs_as(Role.ORG_ADMIN))
    return active if actor.is_proxy_admin else active.filter(held)
