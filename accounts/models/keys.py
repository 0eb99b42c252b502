import secrets
from typing import Self

from django.db import models
from django.db.models import Q

from accounts.actor import Actor
from accounts.models.people import User
from accounts.models.tree import Project, Team


def new_key_id() -> str:
    return f"key-{secrets.token_hex(8)}"


class KeyQuerySet(models.QuerySet["Key"]):
    def visible_to(self, actor: Actor) -> Self:
        if actor.sees_everything:
            return self
        readable = Q(team__org__name__in=actor.readable_orgs) | Q(team__name__in=actor.readable_teams)
        return self.filter(readable | Q(owner=actor.user) if actor.user else readable)


class Key(models.Model):
    """What a client calls the inference API with. A limit that is null does not apply."""

    id = models.CharField(primary_key=True, max_length=64, default=new_key_id, editable=False)
    name = models.CharField(max_length=128, blank=True)
    secret_hash = models.CharField(max_length=64, unique=True, editable=False)
    team = models.ForeignKey(Team, models.PROTECT, related_name="keys")
    project = models.ForeignKey(Project, models.PROTECT, null=True, blank=True, related_name="keys")
    owner = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="keys")
    rpm = models.PositiveIntegerField("requests a minute", null=True, blank=True)
    tpm = models.PositiveIntegerField("tokens a minute", null=True, blank=True)
    max_inflight = models.PositiveIntegerField("requests at once", null=True, blank=True)
    tags = models.JSONField(default=list, blank=True)
    allowlist = models.JSONField(default=list, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True, blank=True)
    revoked_at = models.DateTimeField(null=True, blank=True)

    objects = KeyQuerySet.as_manager()

    def __str__(self) -> str:
        return self.id
