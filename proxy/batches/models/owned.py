"""Whom a file or a batch belongs to, and the key that seals what it holds."""

from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from django.db import models

from accounts.actor import Actor
from accounts.callers import Caller
from accounts.models import Key, Names, Team, User
from accounts.models.keys import UNKNOWN_HOLDERS
from proxy.batches import keys
from proxy.errors import cannot_check_key

Row = TypeVar("Row", bound="Owned")


class Owner(NamedTuple):
    """A person within a team or, without a person, a key."""

    team_id: int
    user_id: int | None
    # Empty for a person's own secret, access token or session, which reach all that they have in the team.
    # Otherwise others can send the same credential, so it reaches only what was made under this name.
    via: str = ""

    @classmethod
    def of(cls, caller: Caller) -> Self:
        key = Key.objects.filter(pk=caller.key_id).first()
        team = Team.objects.filter(name=Names.load().current("team", caller.team)).first()
        if not (key and team):
            raise cannot_check_key()
        return cls(team.pk, caller.user_id, _via(caller, key))

    @classmethod
    def of_session(cls, team_id: int, actor: Actor) -> Self:
        if actor.user_id is None:
            return cls(team_id, None, "operator")
        return cls(team_id, actor.user_id, _shown_to({actor.user_id, *actor.shared_with}, actor.user_id))

    def fields(self) -> dict[str, Any]:
        return self._asdict()


def _via(caller: Caller, key: Key) -> str:
    if caller.user_id is None:
        return f"key:{key.pk}/{caller.pseudonym}"
    holders = key.holders_of(caller.secret_hash) if caller.secret_hash else set()
    # Whoever runs a front end can name anyone.
    if caller.pseudonym or UNKNOWN_HOLDERS in holders:
        return f"key:{key.pk}/"
    shown_to = _shown_to(holders, caller.user_id)
    # An admin can make or rotate a key for anyone, and must not reach their other keys' files with it.
    return f"key:{key.pk}/{shown_to}" if shown_to and caller.user_id not in holders else shown_to


def _shown_to(holders: set[int], user_id: int) -> str:
    return "" if holders <= {user_id} else f"shown-to:{','.join(map(str, sorted(holders)))}"


class OwnedQuerySet(models.QuerySet[Row]):
    def of(self, owner: Owner) -> Self:
        theirs = self.filter(team=owner.team_id, user=owner.user_id)
        return theirs if owner.user_id and not owner.via else theirs.filter(via=owner.via)


class Owned(models.Model):
    team = models.ForeignKey(Team, models.PROTECT, related_name="+")
    user = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="+")
    via = models.CharField(max_length=128, blank=True)
    # The row's own key, and the fingerprint of the key that sealed it. Emptying both destroys the content.
    sealed_key = models.BinaryField(default=b"")
    sealed_with = models.CharField(max_length=16, blank=True, editable=False)

    # Without this, mypy's Django plugin never finishes with an abstract model that has no manager.
    _default_manager: ClassVar[models.Manager[Any]]

    class Meta:
        abstract = True

    def save(self, *args: Any, **options: Any) -> None:
        if self._state.adding and not self.sealed_with:
            self.seal_key(keys.new_key())
        super().save(*args, **options)

    @property
    def owner(self) -> Owner:
        return Owner(self.team_id, self.user_id, self.via)

    @property
    def has_key(self) -> bool:
        return self.sealed_with in keys.ring().by_fingerprint

    @cached_property
    def own_key(self) -> bytes:
        if self._state.adding and not self.sealed_with:
            self.seal_key(keys.new_key())
        return keys.open_sealed(keys.ring().key(self.sealed_with), self.sealed_key, f"key of {self.pk}")

    def seal_key(self, own_key: bytes) -> None:
        ring = keys.ring()
        self.sealed_key = keys.seal(ring.key(ring.newest), own_key, f"key of {self.pk}")
        self.sealed_with = ring.newest

    def seal(self, value: bytes, context: str) -> bytes:
        """`context` says which value it is, so that one cannot be put in the place of another."""
        return keys.seal(self.own_key, value, context)

    def open(self, sealed: bytes | memoryview, context: str) -> bytes:
        return keys.open_sealed(self.own_key, sealed, context)
