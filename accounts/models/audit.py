from typing import Final, Self

import orjson
from django.db import models
from django.db.models import Q
from django.utils.crypto import salted_hmac

from accounts.models.names import Names
from accounts.roles import RoleHolder

# In place of an organisation's name, for an entry that concerns them all. No name can be spelt so.
ALL_ORGS: Final = "*"
MOVED = "team.moved"


class AuditEntryQuerySet(models.QuerySet["AuditEntry"]):
    def visible_to(self, actor: RoleHolder) -> Self:
        if actor.sees_everything:
            return self
        names = Names.load()
        readable = Q(team__in=names.every("team", *actor.readable_teams))
        if actor.readable_orgs:
            readable |= concerning_orgs(names.every("org", *actor.readable_orgs)) | Q(org=ALL_ORGS)
        return self.filter(readable | Q(actor_id=actor.user_id) if actor.user_id else readable)


def concerning_orgs(orgs: set[str]) -> Q:
    """A move is filed under the organisation that gained the team, and concerns the one that lost it too."""
    moves = AuditEntry.objects.filter(action=MOVED).values_list("number", "before")
    return Q(org__in=orgs) | Q(number__in=[number for number, old in moves if old and old["org"] in orgs])


class AuditEntry(models.Model):
    """One change or sign-in. It stores names rather than foreign keys, so that it never has to change."""

    MAX_TARGET_LENGTH: Final = 512

    number = models.BigIntegerField(primary_key=True)
    at = models.DateTimeField()
    actor = models.CharField(max_length=128)
    actor_id = models.BigIntegerField(null=True, db_index=True)
    surface = models.CharField(max_length=16)
    request_id = models.CharField(max_length=64, blank=True)
    action = models.CharField(max_length=64)
    target = models.CharField(max_length=MAX_TARGET_LENGTH, db_index=True)
    org = models.CharField(max_length=64, blank=True, db_index=True)
    team = models.CharField(max_length=64, blank=True, db_index=True)
    before = models.JSONField(null=True)
    after = models.JSONField(null=True)
    digest = models.CharField(max_length=64)

    objects = AuditEntryQuerySet.as_manager()

    class Meta:
        indexes = [models.Index(fields=["number"], condition=Q(action=MOVED), name="moves_of_teams")]

    def __str__(self) -> str:
        return f"{self.number}: {self.actor} {self.action} {self.target}"

    def compute_digest(self, previous_digest: str, key: str | None = None) -> str:
        """An HMAC, so that someone who can write to the database cannot recompute the chain after an edit."""
        who = [self.actor, self.actor_id, self.surface, self.request_id]
        what = [self.action, self.target, self.org, self.team, self.before, self.after]
        content = orjson.dumps(
            [previous_digest, self.number, self.at, who, what], option=orjson.OPT_SORT_KEYS
        )
        return salted_hmac("llmflow.audit", content, key, algorithm="sha256").hexdigest()


class AuditHead(models.Model):
    """The last entry's number and digest. Writers lock this one row, which puts their entries in order."""

    number = models.BigIntegerField(default=0)
    digest = models.CharField(max_length=64, blank=True)
    # Of the one secret key that may write. Empty until the first write of a new or upgraded database.
    key_fingerprint = models.CharField(max_length=64, blank=True, default="", db_default="")

    def __str__(self) -> str:
        return f"{self.number}:{self.digest}"
