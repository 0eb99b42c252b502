import secrets
from collections.abc import Iterable
from typing import Any, Self

from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.db import models
from django.db.models import Q
from django.db.models.functions import Coalesce
from django.utils import timezone

from accounts.models.tree import Account, Organisation, Team
from accounts.models.user_names import (
    FOLDED,
    MAX_FOLDED_LENGTH,
    MAX_LENGTH,
    FoldedNameField,
    validate_user_name,
)
from accounts.roles import Role, RoleHolder
from llmflow.core.spelling import fold


def new_token_id() -> str:
    return f"tok-{secrets.token_hex(8)}"


class UserQuerySet(models.QuerySet["User"]):
    def visible_to(self, actor: RoleHolder) -> Self:
        """The actor, people with a role or a home that the actor may see, and those an org admin created."""
        if actor.sees_everything:
            return self
        readable = Q(pk__in=RoleBinding.objects.visible_to(actor).values("user"))
        if actor.readable_orgs:
            readable |= Q(home_org__name__in=actor.readable_orgs)
            # Those who only use access tokens, and those who have left.
            for tie in ("keys__team__org__name__in", "offboardings__org__name__in"):
                readable |= Q(pk__in=User.objects.filter(Q((tie, actor.readable_orgs))).values("pk"))
        if actor.user_id:
            readable |= Q(pk=actor.user_id)
            if actor.orgs_as(Role.ORG_ADMIN):
                readable |= Q(created_by=actor.user_id)
        return self.filter(readable)

    def named(self, name: str) -> Self:
        """Matches the name in any spelling, with an expression that can use the unique index."""
        return self.alias(folded=FOLDED).filter(folded=fold(name))

    def named_any(self, names: Iterable[str]) -> Self:
        return self.alias(folded=FOLDED).filter(folded__in=[fold(name) for name in names])


UserManager = BaseUserManager.from_queryset(UserQuerySet)


class User(Account, AbstractBaseUser):
    """A person. They sign in with a token or through an identity provider, never with a password."""

    name = models.CharField(max_length=MAX_LENGTH, unique=True, validators=[validate_user_name])
    folded_name = FoldedNameField(max_length=MAX_FOLDED_LENGTH, null=True, blank=True, editable=False)
    password = models.CharField(max_length=128, default="!", editable=False)
    created_by = models.ForeignKey("self", models.PROTECT, null=True, blank=True, related_name="+")
    # Set and cleared by SCIM, as `disabled_at` is by admins. Clearing one leaves the other in force.
    deactivated_at = models.DateTimeField(null=True, blank=True)
    # The name is an address that nothing has proven: an unverified sign-in or a handed-over link brought it.
    name_is_unproven = models.BooleanField(db_default=False, default=False)
    # The organisation whose own identity provider names them. No other organisation's provider may.
    home_org = models.ForeignKey(Organisation, models.PROTECT, null=True, blank=True, related_name="people")

    objects = UserManager()

    USERNAME_FIELD = "name"

    class Meta:
        constraints = [models.UniqueConstraint(FOLDED, name="user_name_any_spelling")]

    @property
    def disabled(self) -> bool:
        return self.disabled_at is not None or self.deactivated_at is not None

    @property
    def is_active(self) -> bool:  # type: ignore[override]
        return not self.disabled

    @property
    def has_provider(self) -> bool:
        return bool(self.home_org_id) or hasattr(self, "provisioned") or self.identities.exists()

    @property
    def is_unproven_guest(self) -> bool:
        """Whether they came by a link that a lead saw. Nobody can give them anything by their name."""
        return self.name_is_unproven and not self.has_provider


class RoleBindingQuerySet(models.QuerySet["RoleBinding"]):
    def visible_to(self, actor: RoleHolder) -> Self:
        if actor.sees_everything:
            return self
        readable = Q(org__name__in=actor.readable_orgs) | Q(team__in=Team.objects.readable_by(actor))
        return self.filter(readable | Q(user=actor.user_id) if actor.user_id else readable)

    def in_force(self) -> Self:
        """Without those whose end has come. A job deletes them within seconds."""
        return self.exclude(ends_at__lte=timezone.now())


class RoleBinding(models.Model):
    class Source(models.TextChoices):
        # A role has one row for each source, so SCIM never takes away what was granted by hand.
        MANUAL = "manual"
        SCIM = "scim"

    user = models.ForeignKey(User, models.CASCADE, related_name="bindings")
    role = models.CharField(max_length=16, choices=Role)
    org = models.ForeignKey(Organisation, models.CASCADE, null=True, blank=True, related_name="bindings")
    team = models.ForeignKey(Team, models.CASCADE, null=True, blank=True, related_name="bindings")
    source = models.CharField(max_length=16, choices=Source, default=Source.MANUAL)
    # Only for a role in a team that was granted by hand.
    ends_at = models.DateTimeField(null=True, blank=True, db_index=True)

    objects = RoleBindingQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                "user", "role", Coalesce("org", 0), Coalesce("team", 0), "source", name="role_bound_once"
            )
        ]

    def __str__(self) -> str:
        return f"{self.role} on {self.scope or 'the gateway'}"

    @property
    def scope(self) -> Organisation | Team | None:
        return self.team or self.org

    @property
    def has_ended(self) -> bool:
        return self.ends_at is not None and self.ends_at <= timezone.now()


class ProviderGroups(models.Model):
    """What the identity provider last said of a person's groups. Their own keys may depend on it."""

    class Source(models.TextChoices):
        SSO = "sso"
        JWT = "jwt"

    user = models.ForeignKey(User, models.CASCADE, related_name="provider_groups")
    source = models.CharField(max_length=8, choices=Source)
    # The organisation whose provider said it, or null for the gateway's own.
    org = models.ForeignKey(Organisation, models.CASCADE, null=True, blank=True, related_name="+")
    # The values of each claim that matched an `sso.role` block, or a `jwt.map` block of `team`.
    claims = models.JSONField(default=dict, blank=True)
    # From an access token: the team of the `jwt.map` block that it matched.
    team = models.ForeignKey(Team, models.CASCADE, null=True, blank=True, related_name="+")
    lapses_at = models.DateTimeField()
    notice_given = models.BooleanField(default=False)

    class Meta:
        constraints = [
            models.UniqueConstraint("user", "source", Coalesce("org", 0), name="groups_once_for_a_provider")
        ]

    def __str__(self) -> str:
        return f"{self.user} by {self.source}"


def holders_field() -> "models.JSONField[Any, Any]":
    return models.JSONField(default=list, blank=True, db_default=models.Value([], models.JSONField()))


class AdminTokenQuerySet(models.QuerySet["AdminToken"]):
    def visible_to(self, actor: RoleHolder) -> Self:
        if actor.sees_everything:
            return self
        return self.filter(user=actor.user_id) if actor.user_id else self.none()

    def live(self) -> Self:
        return self.filter(revoked_at=None).exclude(expires_at__lte=timezone.now())


class AdminToken(models.Model):
    """A person's secret for the admin API. It acts with whatever roles they have at the time."""

    id = models.CharField(primary_key=True, max_length=64, default=new_token_id, editable=False)
    name = models.CharField(max_length=128, blank=True)
    secret_hash = models.CharField(max_length=64, unique=True, editable=False)
    user = models.ForeignKey(User, models.CASCADE, related_name="tokens")
    # Whoever made it has seen its secret. Null for the operator.
    created_by = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="tokens_made")
    # The IDs of others who could have made it under that name.
    shared_with = holders_field()
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True, blank=True)
    last_used_at = models.DateTimeField(null=True, blank=True)
    revoked_at = models.DateTimeField(null=True, blank=True)

    objects = AdminTokenQuerySet.as_manager()

    def __str__(self) -> str:
        return self.id
