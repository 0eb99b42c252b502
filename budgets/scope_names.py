"""Finds the scope that a kind and a typed name stand for."""

from typing import TypeVar

from django.core.exceptions import ValidationError
from django.db import models
from django.db.models import Q

from accounts import rights
from accounts.actor import Actor
from accounts.models import Key, Organisation, Team, User
from accounts.models.people import UserQuerySet
from budgets.models import Budget, ScopeKind
from llmflow.core.config.values import name_problem

M = TypeVar("M", bound=models.Model)


def find_scope(actor: Actor, kind: str, name: str) -> Budget:
    """An unsaved budget on what the names stand for, if the actor may set one there."""
    draft = Budget(kind=kind, scope=f"{kind}:{name}")
    _find_owners(draft, name)
    # The right is checked first, so that the answer does not tell an outsider which names exist.
    rights.require(rights.may_set_budget(actor, draft.kind, draft.team), f"set this {kind} budget")
    team, _, part = name.partition("/")
    if kind != ScopeKind.TAG:
        _found(draft.org or draft.team, "team" if kind == ScopeKind.MEMBERS else kind)
    if draft.team and kind == ScopeKind.PROJECT:
        _found(draft.team.projects.filter(name=part).first(), kind)
    # A front end's user who has no account is known by the pseudonym on their copy of a default.
    if draft.team and kind == ScopeKind.USER and not draft.team.budgets.filter(scope=draft.scope, user=None):
        draft.user = _found(_people_for(actor, draft.team).named(part).first(), kind)
        draft.scope = f"user:{team}/{draft.user.pk}"
    return draft


def _people_for(actor: Actor, team: Team) -> UserQuerySet:
    """The people whom the actor may see, and former members who still have keys or a budget in the team."""
    tied = Q(pk__in=team.keys.values("owner")) | Q(pk__in=team.budgets.values("user"))
    return User.objects.filter(tied | Q(pk__in=User.objects.visible_to(actor).values("pk")))


def _find_owners(draft: Budget, name: str) -> None:
    team, _, part = name.partition("/")
    match draft.kind:
        case ScopeKind.ORG:
            draft.org = Organisation.objects.filter(name=name).first()
        case ScopeKind.TEAM | ScopeKind.MEMBERS:
            draft.team = Team.objects.filter(name=name).first()
        case ScopeKind.PROJECT | ScopeKind.USER:
            if not part:
                raise ValidationError({"name": f"Write it as team/{draft.kind}."})
            draft.team = Team.objects.filter(name=team).first()
        case ScopeKind.KEY:
            draft.key = Key.objects.filter(pk=name).first()
            draft.team = draft.key.team if draft.key else None
        case ScopeKind.TAG:
            if problem := name_problem(name):
                raise ValidationError({"name": f"Use {problem}."})
        case _:
            raise ValidationError({"kind": f"Use one of {', '.join(ScopeKind.values)}."})


def _found(target: M | None, kind: str) -> M:
    if target is None:
        raise ValidationError({"name": f"There is no such {kind}."})
    return target
