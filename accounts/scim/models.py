"""The users and groups that the identity provider has sent. People and their roles are derived from them."""

import unicodedata
import uuid
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Self, TypeVar

from django.conf import settings
from django.db import models
from django.db.models import F, Q
from django.db.models.functions import Coalesce
from django.utils import timezone

T = TypeVar("T")

# At four bytes a character, this still fits in an entry of a PostgreSQL index.
MAX_INDEXED_LENGTH = 512
VALUES_PER_QUERY = 500


def new_scim_id() -> str:
    return str(uuid.uuid4())


def without_case(text: str) -> str:
    """How groups' names and other attributes compare. A looser rule could give one group another's role."""
    return unicodedata.normalize("NFC", text.lower())


def chunks(values: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(values)
    while chunk := list(islice(remaining, VALUES_PER_QUERY)):
        yield chunk


class ResourceKind(models.TextChoices):
    USER = "User"
    GROUP = "Group"


class ResourceQuerySet(models.QuerySet["Resource"]):
    def touch(self) -> None:
        self.update(version=F("version") + 1, modified_at=timezone.now())

    def members_of(self, groups: Iterable[int]) -> Self:
        return self.filter(pk__in=Membership.objects.filter(group__in=groups).values("member"))


class Resource(models.Model):
    """A user or a group. They share a table, since either can be a member and one search covers both."""

    scim_id = models.CharField(max_length=36, unique=True, default=new_scim_id, editable=False)
    kind = models.CharField(max_length=8, choices=ResourceKind)
    # The organisation whose token sent it, or null for the top-level block's. No other token finds it.
    org = models.ForeignKey(
        "accounts.Organisation", models.PROTECT, null=True, blank=True, related_name="+", db_index=False
    )
    # A user's userName or a group's displayName.
    folded_name = models.CharField(max_length=MAX_INDEXED_LENGTH)
    # Every attribute that the provider may write, but for `members`.
    document = models.JSONField(default=dict)
    person = models.OneToOneField(
        settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True, related_name="provisioned"
    )
    # The name under which the push took over a person who existed already. Empty if it created them.
    adopted_as = models.CharField(max_length=128, blank=True)
    # Set by any change that may alter the person's roles, and cleared once `reconcile` has adjusted them.
    roles_due = models.BooleanField(default=False)
    version = models.BigIntegerField(default=0)
    created_at = models.DateTimeField(auto_now_add=True)
    modified_at = models.DateTimeField(auto_now=True)

    objects = ResourceQuerySet.as_manager()

    class Meta:
        # With `kind` first, SQLite would prefer this index to the one that a filter needs.
        constraints = [
            models.UniqueConstraint("folded_name", "kind", Coalesce("org", 0), name="scim_name_once_in_org")
        ]
        indexes = [models.Index(fields=["id"], condition=Q(roles_due=True), name="scim_roles_due")]

    def __str__(self) -> str:
        return self.document.get("userName" if self.kind == ResourceKind.USER else "displayName", "")

    @property
    def etag(self) -> str:
        return f'W/"{self.version}"'


class KindManager(models.Manager[Any]):
    def get_queryset(self) -> ResourceQuerySet:
        return ResourceQuerySet(self.model, using=self._db).filter(kind=self.model.__name__)


class User(Resource):
    objects = KindManager()  # type: ignore[misc]

    class Meta:
        proxy = True


class Group(Resource):
    objects = KindManager()  # type: ignore[misc]

    class Meta:
        proxy = True


def user_model() -> type[User]:
    return User


class Membership(models.Model):
    group = models.ForeignKey(Resource, models.CASCADE, related_name="members", db_index=False)
    member = models.ForeignKey(Resource, models.CASCADE, related_name="memberships")
    # Whether the member is a group, so that finding a group's subgroups does not read its users.
    is_nested = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["group", "member"], name="scim_member_once")]
        indexes = [models.Index(fields=["group"], condition=Q(is_nested=True), name="scim_nested_groups")]

    def __str__(self) -> str:
        return f"{self.member} in {self.group}"


class Term(models.Model):
    """A search term: one value of a resource's document, in the form in which filters compare it."""

    resource = models.ForeignKey(Resource, models.CASCADE, related_name="terms", db_index=False)
    path = models.CharField(max_length=128)
    # The index of the entry that the value is in, for a multi-valued attribute such as `emails`.
    position = models.PositiveSmallIntegerField()
    text = models.CharField(max_length=MAX_INDEXED_LENGTH)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["resource", "path", "position"], name="scim_term_once")
        ]
        indexes = [models.Index(fields=["text", "path"], name="scim_term_text")]

    def __str__(self) -> str:
        return f"{self.path}[{self.position}]"
