"""Finds what a URL names among what the actor may see. Anything else gets a 404, as if it did not exist."""

from typing import Any, TypeVar

from django.db.models import Case, Model, QuerySet, When
from django.http import Http404
from django.utils import timezone

from accounts.actor import Actor
from accounts.models import Key, Organisation, Project, Team, User
from accounts.models.keys import KeyQuerySet
from budgets.admins import RELATED
from budgets.fullness import scope_in_service
from budgets.models import Budget
from budgets.models.budgets import BudgetQuerySet
from budgets.reports.scope_spend import with_spend
from llmflow.core.config import schema
from proxy import runtime
from proxy.batches import oversight
from proxy.batches.models import Batch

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


def batch(actor: Actor, name: str) -> Batch:
    return one_of(oversight.visible_to(actor), pk=name)


def person(actor: Actor, name: str) -> User:
    return one_of(User.objects.visible_to(actor).named(name))


def key(actor: Actor, name: str) -> Key:
    return one_of(keys(actor), pk=name)


def budget(actor: Actor, number: int) -> Budget:
    return one_of(budgets(actor), pk=number)


def keys(actor: Actor) -> KeyQuerySet:
    return Key.objects.visible_to(actor).select_related("team__org", "project__team", "owner")


def budgets(actor: Actor) -> BudgetQuerySet:
    return for_gauges(Budget.objects.visible_to(actor))


def for_gauges(found: BudgetQuerySet) -> BudgetQuerySet:
    """With their spend, `is_in_service`, and all that their names need."""
    now = timezone.now()
    state = {"is_in_service": Case(When(scope_in_service(now), then=True), default=False)}
    return with_spend(found, now).select_related(*RELATED).annotate(**state)


def usable_models(actor: Actor) -> list[schema.Model]:
    every = runtime.gateway().catalogue.models.values()
    if actor.sees_everything:
        return list(every)
    lists = list(
        Team.objects.visible_to(actor).filter(disabled_at=None).values_list("allowed_models", flat=True)
    )
    return [model for model in every if is_on_any(model, lists)]


def is_on_any(model: schema.Model, lists: list[list[str]]) -> bool:
    """An empty list allows every model."""
    return any(model.name in (allowed or [model.name]) for allowed in lists)
