"""What is kept about people who have left an organisation, or have been erased."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Self

from django.db import models
from django.utils import timezone

from accounts.models.people import User
from accounts.models.tree import Organisation
from accounts.roles import RoleHolder, ScopedRole


class OffboardingQuerySet(models.QuerySet["Offboarding"]):
    def visible_to(self, actor: RoleHolder) -> Self:
        if actor.sees_everything:
            return self
        readable = models.Q(org__name__in=actor.readable_orgs)
        return self.filter(readable | models.Q(user=actor.user_id) if actor.user_id else readable)

    def in_force(self) -> Self:
        return self.filter(readmitted_at=None)


class Offboarding(models.Model):
    """Until the person is readmitted, nothing gives them a role or a key in the organisation."""

    user = models.ForeignKey(User, models.CASCADE, related_name="offboardings")
    org = models.ForeignKey(Organisation, models.CASCADE, related_name="offboardings")
    # The row outlasts a readmission, since access tokens from before this time stay refused.
    at = models.DateTimeField(default=timezone.now)
    readmitted_at = models.DateTimeField(null=True, blank=True)

    objects = OffboardingQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "org"], name="offboarded_once")]

    def __str__(self) -> str:
        return f"{self.user} from {self.org}"


class Barred:
    """The organisations that one person is offboarded from, and their teams, by name."""

    def __init__(self) -> None:
        self.orgs: set[str] = set()
        self.teams: set[str] = set()

    @classmethod
    def of_each(cls, users: Iterable[Any]) -> Mapping[int, Self]:
        """Takes people's IDs. It has an answer for any ID."""
        barred: dict[int, Self] = defaultdict(cls)
        in_force = Offboarding.objects.in_force().filter(user__in=users)
        for user, org, team in in_force.values_list("user", "org__name", "org__teams__name"):
            barred[user].orgs.add(org)
            barred[user].teams.update(filter(None, [team]))
        return barred

    @classmethod
    def of(cls, user: User) -> Self:
        return cls.of_each([user.pk])[user.pk]

    def covers(self, role: ScopedRole) -> bool:
        return role.org in self.orgs or role.team in self.teams


class Erasure(models.Model):
    """Marks an account that names nobody any more. It stays, so that its usage still adds up."""

    user = models.OneToOneField(User, models.CASCADE, primary_key=True, related_name="erasure")
    at = models.DateTimeField(default=timezone.now, db_index=True)
    # Whether they had an identity, and so may hold an access token that would create them anew.
    had_identity = models.BooleanField(default=False)
    # Null until their records have been rewritten, and the database's files cleared of what was deleted.
    finished_at = models.DateTimeField(null=True, blank=True, db_index=True)

    def __str__(self) -> str:
        return str(self.user)
