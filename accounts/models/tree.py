"""Organisations, teams and projects. A name that one has had never passes to another."""

from typing import Any, Final, Self

from django.core.exceptions import ValidationError
from django.db import models
from django.db.models import Q

from accounts.roles import Role, RoleHolder
from llmflow.core.config.values import name_problem


def validate_name(name: str) -> None:
    if problem := name_problem(name):
        raise ValidationError(f"Use {problem}.")


def bounds_field() -> "models.JSONField[Any, Any]":
    """For each setting, the value that each `Authority` allows at most. See `accounts.services.bounds`."""
    return models.JSONField(default=dict, db_default=models.Value({}, models.JSONField()), blank=True)


class Account(models.Model):
    """An organisation, a team, a project or a person. It can be disabled, and is never deleted."""

    created_at = models.DateTimeField(auto_now_add=True)
    disabled_at = models.DateTimeField(null=True, blank=True)
    # Set when it is restored. Access tokens from before this time stay refused.
    last_disabled_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        abstract = True

    @property
    def disabled(self) -> bool:
        return self.disabled_at is not None


class OrganisationQuerySet(models.QuerySet["Organisation"]):
    def visible_to(self, actor: RoleHolder) -> Self:
        if actor.sees_everything:
            return self
        through_teams = Team.objects.filter(name__in=actor.teams_as(*Role)).values("org")
        return self.filter(Q(name__in=actor.readable_orgs) | Q(pk__in=through_teams))

    def readable_by(self, actor: RoleHolder) -> Self:
        """The organisations in which the actor may read everything, and not just the name."""
        return self if actor.sees_everything else self.filter(name__in=actor.readable_orgs)


class Organisation(Account):
    kind: Final = "org"

    name = models.CharField(max_length=64, unique=True, validators=[validate_name])
    allowlist = models.JSONField(default=list, blank=True)
    bounds = bounds_field()

    objects = OrganisationQuerySet.as_manager()

    def __str__(self) -> str:
        return self.name


class TeamQuerySet(models.QuerySet["Team"]):
    def visible_to(self, actor: RoleHolder) -> Self:
        if actor.sees_everything:
            return self
        return self.filter(Q(org__name__in=actor.readable_orgs) | Q(name__in=actor.teams_as(*Role)))

    def readable_by(self, actor: RoleHolder) -> Self:
        """The teams in which the actor may read everything. Being a member is not enough."""
        if actor.sees_everything:
            return self
        return self.filter(Q(org__name__in=actor.readable_orgs) | Q(name__in=actor.readable_teams))


class Team(Account):
    kind: Final = "team"

    name = models.CharField(max_length=64, unique=True, validators=[validate_name])
    org = models.ForeignKey(Organisation, models.PROTECT, related_name="teams")
    allowed_models = models.JSONField(default=list, blank=True, help_text="Empty means every model.")
    # The most that a member may give a key (`rpm`, `tpm`, `max_inflight`), and `max_keys`. Any may be absent.
    member_limits = models.JSONField(default=dict, blank=True)
    allowlist = models.JSONField(default=list, blank=True)
    bounds = bounds_field()

    objects = TeamQuerySet.as_manager()

    def __str__(self) -> str:
        return self.name


class ProjectQuerySet(models.QuerySet["Project"]):
    def visible_to(self, actor: RoleHolder) -> Self:
        return self.filter(team__in=Team.objects.visible_to(actor))


class Project(Account):
    name = models.CharField(max_length=64, validators=[validate_name])
    team = models.ForeignKey(Team, models.PROTECT, related_name="projects")
    bounds = bounds_field()

    objects = ProjectQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "name"], name="project_name_in_team")]

    def __str__(self) -> str:
        return f"{self.team}/{self.name}"
