"""The table of budgets."""

from collections.abc import Iterable
from datetime import date, datetime
from typing import Self

from django.db import models
from django.db.models import Q

from accounts.actor import Actor
from accounts.models import Key, Organisation, Team, User
from accounts.models.tree import bounds_field
from budgets.periods import Window, as_datetime, local_day, local_window, midnight


class ScopeKind(models.TextChoices):
    """The kinds of scope that a budget can apply to."""

    ORG = "org", "Organisation"
    TEAM = "team", "Team"
    PROJECT = "project", "Project"
    USER = "user", "Person"
    MEMBERS = "members", "Each member of a team"
    KEY = "key", "Key"
    TAG = "tag", "Tag"


class Period(models.TextChoices):
    DAY = "day"
    WEEK = "week"
    MONTH = "month"
    ONCE = "once"


REPEATING = (Period.DAY.value, Period.WEEK.value, Period.MONTH.value)


class BudgetQuerySet(models.QuerySet["Budget"]):
    def visible_to(self, actor: Actor) -> Self:
        if actor.sees_everything:
            return self
        # With no joins, so that each condition can use its column's index.
        readable = Q(pk__in=[])
        if actor.readable_orgs:
            readable |= Q(org__in=Organisation.objects.readable_by(actor))
        if actor.readable_orgs or actor.readable_teams:
            readable |= Q(team__in=Team.objects.readable_by(actor))
        if actor.user:
            readable |= Q(user=actor.user) | Q(key__in=Key.objects.filter(owner=actor.user))
        return self.filter(readable)

    def beside(self, budget: "Budget") -> Self:
        """Those of its scope, and those that meet it on a person's scope by way of their team's defaults."""
        meets = {ScopeKind.USER: ScopeKind.MEMBERS, ScopeKind.MEMBERS: ScopeKind.USER}
        if kind := meets.get(ScopeKind(budget.kind)):
            return self.filter(Q(scope=budget.scope) | Q(team=budget.team, kind=kind), default=None)
        return self.filter(scope=budget.scope)

    def under_defaults(self, scopes: Iterable[str]) -> Self:
        """The budgets of the people in each team whose `members` scope is among these."""
        teams = [scope.removeprefix("members:") for scope in scopes if scope.startswith("members:")]
        return self.filter(kind=ScopeKind.USER, team__in=Team.objects.filter(name__in=teams))


class Budget(models.Model):
    """A limit on one scope's spend in each period, or once as a grant. Amounts are nano-GPU-hours."""

    kind = models.CharField(max_length=16, choices=ScopeKind)
    scope = models.CharField(max_length=200)
    model = models.CharField(max_length=200, blank=True, help_text="Empty means all models together.")
    label = models.CharField(max_length=64, blank=True, default="", help_text="A grant's funding code.")
    period = models.CharField(max_length=8, choices=Period)
    starts_at = models.DateTimeField(null=True, blank=True)
    ends_at = models.DateTimeField(null=True, blank=True)
    # Set on a person's copy of their team's default.
    default = models.ForeignKey("self", models.CASCADE, null=True, blank=True, related_name="copies")
    max_cost = models.BigIntegerField()
    soft_limit = models.BigIntegerField(null=True, blank=True)
    increase = models.BigIntegerField(default=0)
    increase_expires_at = models.DateTimeField(null=True, blank=True)
    bounds = bounds_field()
    # These decide who may see and set the budget. `team` is also set for a project, person or key.
    # On a tag's budget, `org` is the one organisation that may use the tag.
    org = models.ForeignKey(Organisation, models.PROTECT, null=True, blank=True, related_name="budgets")
    team = models.ForeignKey(Team, models.PROTECT, null=True, blank=True, related_name="budgets")
    user = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="budgets")
    key = models.ForeignKey(Key, models.PROTECT, null=True, blank=True, related_name="budgets")

    objects = BudgetQuerySet.as_manager()

    # Not stored: `budgets.reports.scope_spend.with_spend` fills them in.
    spent: int
    # The part of `spent` that comes from adjustments.
    adjusted: int = 0
    as_of: datetime
    # Filled in for the console alone.
    is_in_service: bool

    class Meta:
        constraints = [models.UniqueConstraint(fields=["scope", "model", "label"], name="one_budget")]

    def __str__(self) -> str:
        model, label = self.model and f" on {self.model}", self.label and f" ({self.label})"
        return f"{self.kind} {self.name}{model}{label}"

    @property
    def name(self) -> str:
        name = self.scope.partition(":")[2]
        return f"{name.partition('/')[0]}/{self.user.name}" if self.user else name

    @property
    def is_grant(self) -> bool:
        return self.ends_at is not None

    def window_at(self, moment: float) -> Window:
        if self.starts_at and self.ends_at:
            return Window(int(self.starts_at.timestamp()), int(self.ends_at.timestamp()))
        return local_window(self.period, moment)

    def is_in_force_at(self, moment: float) -> bool:
        start, end = self.window_at(moment)
        return start <= moment < end

    def covers(self, model: str, day: date) -> bool:
        """Whether it is in force for the model during any of that local day."""
        start, end = self.window_at(midnight(day))
        return self.model in ("", model) and local_day(start) <= day <= local_day(end - 1)

    def limit_at(self, moment: float) -> int:
        raised = self.increase_expires_at and moment < self.increase_expires_at.timestamp()
        return self.max_cost + self.increase if raised else self.max_cost

    @property
    def effective_limit(self) -> int:
        return self.limit_at(self.as_of.timestamp())

    @property
    def period_start(self) -> datetime:
        return as_datetime(self.window_at(self.as_of.timestamp()).start)

    @property
    def resets_at(self) -> datetime:
        """The end of the period. A grant ends then."""
        return as_datetime(self.window_at(self.as_of.timestamp()).end)
