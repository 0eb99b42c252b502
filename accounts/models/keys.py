import math
import secrets
from datetime import datetime
from typing import Final, Self

from django.core.exceptions import ValidationError
from django.db import models
from django.db.models import Q
from django.utils import timezone

from accounts import credentials
from accounts.models.people import User, holders_field
from accounts.models.tree import Organisation, Project, Team, bounds_field, validate_name
from accounts.roles import RoleHolder

LIMITS = ("rpm", "tpm", "max_inflight")
MAX_TAGS = 16
# Among the holders of a secret, this stands for people whom no ID names, such as those who can read Vault.
UNKNOWN_HOLDERS = 0
SYNTHETIC_PREFIX = "jwt-"


def new_key_id() -> str:
    return f"key-{secrets.token_hex(8)}"


def validate_tags(tags: list[str]) -> None:
    if len(tags) > MAX_TAGS:
        raise ValidationError(f"A key has {MAX_TAGS} tags at most.")
    for tag in tags:
        validate_name(tag)


def _secret_hash() -> "models.CharField[str | None, str | None]":
    # Null rather than empty, or two keys without one would not be unique.
    return models.CharField(max_length=64, unique=True, null=True, blank=True, editable=False)


class Authority(models.IntegerChoices):
    """In what capacity someone suspends a key or sets a limit. Nobody with less authority may undo that."""

    OWNER = 1, "its owner"
    TEAM = 2, "an admin of its team"
    ORG = 3, "an admin of its organisation"
    GATEWAY = 4, "a gateway admin"


class Reach(models.IntegerChoices):
    """Whose members a front end may act for. Each has the number of the `Authority` that it takes."""

    TEAM = 2, "its own team"
    ORG = 3, "any team of its organisation"
    GATEWAY = 4, "any team"


class TeamAccess(models.IntegerChoices):
    """What a person's roles let them do in a team."""

    NOTHING = 0
    READ = 1
    MAKE_KEYS = 2


class RoleProblem(models.TextChoices):
    NONE = "", ""
    NO_ROLE = "no_role", "Its owner lost their role in its team. It resumes when they regain one."
    LAPSED = (
        "lapsed",
        "Its owner has not signed in or used an access token for 90 days. It resumes when they do.",
    )


class KeyQuerySet(models.QuerySet["Key"]):
    def visible_to(self, actor: RoleHolder) -> Self:
        if actor.sees_everything:
            return self
        # A join in place of the subquery would have the database read every key.
        readable = Q(team__in=Team.objects.readable_by(actor))
        return self.filter(readable | Q(owner=actor.user_id) if actor.user_id else readable)

    def live(self) -> Self:
        return self.filter(revoked_at=None).exclude(expires_at__lte=timezone.now())

    def unsuspended(self) -> Self:
        return self.filter(suspended_at=None, role_problem=RoleProblem.NONE)

    def known_to(self, user: User) -> Self:
        """The live keys, other than their own, for which the person was given a secret that still works."""
        in_grace = Q(previous_secret_given_to=user, previous_expires_at__gt=timezone.now())
        return self.live().filter(Q(secret_given_to=user) | in_grace).exclude(owner=user)


class Key(models.Model):
    """What a client calls the inference API with. A limit that is null does not apply.

    A synthetic key stands for one person's access tokens. Its ID starts with "jwt-", and it has no secret.
    """

    kind: Final = "key"

    id = models.CharField(primary_key=True, max_length=64, default=new_key_id, editable=False)
    name = models.CharField(max_length=128, blank=True)
    secret_hash = _secret_hash()
    # The secret that a rotation replaced, and the one that a scheduled rotation is writing to Vault.
    previous_secret_hash = _secret_hash()
    next_secret_hash = _secret_hash()
    # Who was shown each secret. Null for the operator, and for a secret that went to Vault.
    secret_given_to = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="+")
    previous_secret_given_to = models.ForeignKey(
        User, models.PROTECT, null=True, blank=True, related_name="+"
    )
    # Who else could have each secret: the IDs of those who could act under that name, or `UNKNOWN_HOLDERS`.
    secret_shared_with = holders_field()
    previous_secret_shared_with = holders_field()
    team = models.ForeignKey(Team, models.PROTECT, related_name="keys")
    project = models.ForeignKey(Project, models.PROTECT, null=True, blank=True, related_name="keys")
    owner = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="keys")
    rpm = models.PositiveIntegerField("requests a minute", null=True, blank=True)
    tpm = models.PositiveIntegerField("tokens a minute", null=True, blank=True)
    max_inflight = models.PositiveIntegerField("requests at once", null=True, blank=True)
    # The limits that an admin chose for this key. For its owner, they replace the team's member limits.
    granted_limits = models.JSONField(default=dict, blank=True)
    tags = models.JSONField(default=list, blank=True, validators=[validate_tags])
    allowlist = models.JSONField(default=list, blank=True)
    # Empty means all of its team's. Its team's list holds as well, whatever this one says.
    allowed_models = models.JSONField(
        default=list, blank=True, db_default=models.Value([], models.JSONField())
    )
    bounds = bounds_field()
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True, blank=True)
    last_used_at = models.DateTimeField(null=True, blank=True)
    rotated_at = models.DateTimeField(null=True, blank=True)
    previous_expires_at = models.DateTimeField(null=True, blank=True)
    revoked_at = models.DateTimeField(null=True, blank=True)
    # A suspension by hand. It is apart from `role_problem`, so that ending one leaves the other in force.
    suspended_at = models.DateTimeField(null=True, blank=True)
    suspended_by = models.PositiveSmallIntegerField(choices=Authority, null=True, blank=True)
    suspension_note = models.CharField(max_length=200, blank=True)
    # The most access that the owner has had to the team while holding the key. With less, it is suspended.
    required_access = models.PositiveSmallIntegerField(choices=TeamAccess, default=TeamAccess.NOTHING)
    role_problem = models.CharField(max_length=16, choices=RoleProblem, blank=True)
    # Set while the owner has that access only through a group at the identity provider.
    lapses_at = models.DateTimeField(null=True, blank=True)
    # Set on a front end's key, with the organisation that its team was in then.
    marked_reach = models.PositiveSmallIntegerField(choices=Reach, null=True, blank=True)
    marked_in = models.ForeignKey(Organisation, models.PROTECT, null=True, blank=True, related_name="+")
    # With Django's secret key, this gives the secret with which the front end signs for its people.
    signing_seed = models.CharField(max_length=64, blank=True, db_default="", default="", editable=False)
    # When any of those three last changed.
    marked_at = models.DateTimeField(null=True, blank=True)

    objects = KeyQuerySet.as_manager()

    def __str__(self) -> str:
        return self.id

    def holders_of(self, secret_hash: str) -> set[int]:
        """The IDs of all who could have this secret, apart from the operator."""
        if secret_hash == self.secret_hash:
            given_to, others = self.secret_given_to_id, self.secret_shared_with
        elif secret_hash == self.previous_secret_hash:
            given_to, others = self.previous_secret_given_to_id, self.previous_secret_shared_with
        else:
            # It is on its way to Vault, or has been rotated out since it was checked.
            return {UNKNOWN_HOLDERS}
        return {given_to, *others} if given_to else set(others)

    @property
    def is_synthetic(self) -> bool:
        return self.id.startswith(SYNTHETIC_PREFIX)

    @property
    def reach(self) -> Reach | None:
        """None unless it is a front end's. What one organisation allowed does not move to another."""
        if self.marked_reach == Reach.ORG and self.marked_in_id != self.team.org_id:
            return Reach.TEAM
        return Reach(self.marked_reach) if self.marked_reach else None

    @property
    def acts_for_users(self) -> bool:
        return self.marked_reach is not None

    @property
    def has_signing_secret(self) -> bool:
        return bool(self.signing_seed)

    @property
    def acts_within(self) -> str | None:
        """The reach as the API and the audit log spell it."""
        return self.reach.name.lower() if self.reach else None

    @property
    def signing_secret(self) -> str:
        return credentials.derived_secret("llmflow.front_end", self.signing_seed) if self.signing_seed else ""

    @property
    def has_expired(self) -> bool:
        return bool(self.expires_at and self.expires_at <= timezone.now())

    @property
    def is_in_grace(self) -> bool:
        """Whether the secret that the last rotation replaced still works."""
        if self.revoked_at or self.has_expired:
            return False
        return bool(self.previous_expires_at and self.previous_expires_at > timezone.now())

    @property
    def grace_ends_at(self) -> datetime | None:
        return min(filter(None, (self.previous_expires_at, self.expires_at)), default=None)

    @property
    def suspended_for(self) -> str | None:
        """One of "admin", "owner" and the `RoleProblem`s, or None if the key is not suspended."""
        if self.suspended_by:
            return "owner" if self.suspended_by == Authority.OWNER else "admin"
        return self.role_problem or None

    @property
    def why_suspended(self) -> str:
        """For whoever holds the key, so it names nobody and leaves out the note."""
        by_hand = f"It was suspended by {Authority(self.suspended_by).label}." if self.suspended_by else ""
        return f"{by_hand} {RoleProblem(self.role_problem).label}".strip()

    def may_use(self, model: str) -> bool:
        return all(model in names for names in (self.allowed_models, self.team.allowed_models) if names)

    def set_by(self, setting: str) -> int:
        """The highest `Authority` that has set it. A team's admins leave no bound."""
        return max(map(int, self.bounds.get(setting, {})), default=Authority.TEAM)

    def ceiling(self, limit: str) -> int | None:
        """The highest value that the key's owner may give one of `LIMITS`; None if there is no bound."""
        return self.granted_limits.get(limit, self.team.member_limits.get(limit)) if self.owner_id else None

    @property
    def exceptions(self) -> list[str]:
        """Those of `LIMITS` in which an admin lets this key exceed the members' limits."""
        caps = self.team.member_limits if self.owner_id else {}
        granted = self.granted_limits
        return [name for name in LIMITS if name in caps and (granted.get(name, 1) or math.inf) > caps[name]]

    def exceeds_ceiling(self, limit: str, value: int | None) -> bool:
        ceiling = self.ceiling(limit)
        return ceiling is not None and (not value or value > ceiling)


class RotationSchedule(models.Model):
    key = models.OneToOneField(Key, models.CASCADE, primary_key=True, related_name="rotation")
    every = models.DurationField()
    grace_period = models.DurationField()
    target = models.CharField(max_length=512, help_text="The Vault field that each new secret is written to.")
    due_at = models.DateTimeField(db_index=True)
    # Set until Vault is known to hold the newest secret, which this and Django's secret key together give.
    seed = models.CharField(max_length=64, blank=True, editable=False)
    # Why the latest try could not write to Vault. Empty if it could.
    failure = models.TextField(blank=True, db_default="", default="", editable=False)

    def __str__(self) -> str:
        return f"{self.key_id} into {self.target}"
