from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.core.validators import RegexValidator
from django.db import models
from django.db.models.functions import Coalesce, Lower

from accounts.actor import Role
from accounts.models.tree import Node, Organisation, Team

validate_user_name = RegexValidator(r"\A[A-Za-z0-9_.@+-]+\Z", "Use letters, digits and _ . - @ + only.")


class User(Node, AbstractBaseUser):
    """A person. They sign in with a token or through an identity provider, never with a password."""

    name = models.CharField(max_length=128, unique=True, validators=[validate_user_name])
    password = models.CharField(max_length=128, default="!", editable=False)

    objects = BaseUserManager()

    USERNAME_FIELD = "name"

    class Meta:
        constraints = [models.UniqueConstraint(Lower("name"), name="user_name_any_case")]

    @property
    def is_active(self) -> bool:  # type: ignore[override]
        return not self.disabled


class RoleBinding(models.Model):
    class Source(models.TextChoices):
        # Each source keeps its own row, so provisioning never takes away what was granted by hand.
        MANUAL = "manual"
        SCIM = "scim"

    user = models.ForeignKey(User, models.CASCADE, related_name="bindings")
    role = models.CharField(max_length=16, choices=Role)
    org = models.ForeignKey(Organisation, models.CASCADE, null=True, blank=True, related_name="bindings")
    team = models.ForeignKey(Team, models.CASCADE, null=True, blank=True, related_name="bindings")
    source = models.CharField(max_length=16, choices=Source, default=Source.MANUAL)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                "user", "role", Coalesce("org", 0), Coalesce("team", 0), "source", name="role_bound_once"
            )
        ]

    def __str__(self) -> str:
        return f"{self.role} on {self.team or self.org or 'the gateway'}"
