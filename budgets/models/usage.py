"""The ledger's tables. They hold names, not foreign keys: history must not change when accounts do."""

from typing import Self, TypeVar

from django.db import models
from django.db.models import Q

from accounts.actor import Actor
from accounts.models.names import KINDS, Names

M = TypeVar("M", bound="Attributed")


class Outcome(models.TextChoices):
    COMPLETED = "completed", "Completed"
    ABORTED = "aborted", "The client left"
    PARTIAL = "partial", "Broke off in mid-answer"
    FAILED = "failed", "Failed before any output"
    REFUSED = "refused", "Refused"


def readable_by(actor: Actor, names: Names) -> Q:
    """Usage in the organisations and teams that the actor may read. Check `sees_everything` first."""
    orgs, teams = names.every("org", *actor.readable_orgs), names.every("team", *actor.readable_teams)
    return Q(org__in=orgs) | Q(team__in=teams)


def visible_to(actor: Actor, names: Names) -> Q:
    """That, and the actor's own usage. Check `sees_everything` first."""
    readable = readable_by(actor, names)
    return readable | Q(user_id=actor.user.pk) if actor.user else readable


class AttributedQuerySet(models.QuerySet[M]):
    def visible_to(self, actor: Actor, names: Names | None = None) -> Self:
        return self if actor.sees_everything else self.filter(visible_to(actor, names or Names.load()))


class TeamAttributed(models.Model):
    """Which team used which model, on what terms. No column is null, so that they can be a unique key."""

    org = models.CharField(max_length=64)
    team = models.CharField(max_length=64)
    project = models.CharField(max_length=64, blank=True)
    model = models.CharField(max_length=200, blank=True)
    pool = models.CharField(max_length=64, blank=True)
    tags = models.TextField(blank=True, help_text="Sorted, and joined by commas.")
    # These stay as they were when the request ended, whatever the zone, the price and the grants become.
    day = models.DateField(help_text="In the billing zone. A month's rollup has the local month's first day.")
    price = models.BigIntegerField(default=0, help_text="Millionths of the currency for each GPU-hour.")
    currency = models.CharField(max_length=3, blank=True, default="")
    grant = models.CharField(max_length=64, blank=True, default="", help_text="The funding code.")

    class Meta:
        abstract = True


class Attributed(TeamAttributed):
    """Adds the key that was used, and its owner."""

    key = models.CharField(max_length=64)
    user_id = models.BigIntegerField(default=0, help_text="0 for a key without an owner.")

    objects = AttributedQuerySet.as_manager()

    class Meta:
        abstract = True


TEAM_DIMENSIONS = ("day", "org", "team", "project", "model", "pool", "tags", "price", "currency", "grant")
DIMENSIONS = (*TEAM_DIMENSIONS, "key", "user_id")
COUNTS = ("requests", "refused_requests", "failed_requests", "estimated_requests")
SUMS = (*COUNTS, "prompt_tokens", "completion_tokens", "cached_tokens", "cost")
INTERRUPTIONS = ("pauses", "moves", "reclaimed_slot_ms")
ALL_SUMS = (*SUMS, *INTERRUPTIONS, "audio_ms")


class UsageRecord(Attributed):
    """One request. It never holds a prompt or an answer."""

    id = models.CharField(primary_key=True, max_length=64)
    answer_id = models.CharField(max_length=96, blank=True, default="", help_text="The `id` in its answer.")
    finished_at = models.DateTimeField(db_index=True)
    endpoint = models.CharField(max_length=64)
    streamed = models.BooleanField()
    sequences = models.IntegerField()
    outcome = models.CharField(max_length=16, choices=Outcome)
    status = models.SmallIntegerField()
    error_code = models.CharField(max_length=64, blank=True)
    error_message = models.CharField(max_length=300, blank=True, help_text="The gateway's own words only.")
    upstream = models.CharField(max_length=64, blank=True)
    attempts = models.SmallIntegerField()
    priority = models.SmallIntegerField(null=True)
    borrowed = models.BooleanField()
    reclaims = models.SmallIntegerField()
    reclaimed_slot_ms = models.BigIntegerField()
    pauses = models.BigIntegerField(default=0, db_default=0)
    moves = models.BigIntegerField(default=0, db_default=0)
    paused_ms = models.BigIntegerField(default=0, db_default=0)
    queue_ms = models.BigIntegerField()
    waited_for = models.CharField(max_length=16, blank=True, default="")
    first_token_ms = models.BigIntegerField(null=True)
    total_ms = models.BigIntegerField()
    prompt_tokens = models.BigIntegerField(null=True)
    completion_tokens = models.BigIntegerField(null=True)
    cached_tokens = models.BigIntegerField(null=True)
    audio_ms = models.BigIntegerField(default=0, db_default=0)
    cost = models.BigIntegerField(help_text="Nano-GPU-hours.")
    estimated = models.BooleanField()
    count = models.PositiveIntegerField(default=1, db_default=1, help_text="The requests that it stands for.")

    class Meta:
        indexes = [
            models.Index(fields=["user_id", "finished_at"], name="records_of_user"),
            models.Index(fields=["team", "finished_at"], name="records_of_team"),
            models.Index(fields=["answer_id"], name="records_by_answer"),
        ]

    def __str__(self) -> str:
        return self.id

    @property
    def audio_seconds(self) -> float:
        return self.audio_ms / 1000

    def under_current_names(self, names: Names) -> Self:
        """For showing. The stored record keeps the names that it was written with."""
        for kind in KINDS:
            setattr(self, kind, names.current(kind, getattr(self, kind)))
        return self


class Span(models.TextChoices):
    """The length of time that a rollup covers. Reports rely on the order, longest first."""

    MONTH = "month"
    DAY = "day"
    HOUR = "hour"


class Sums(models.Model):
    """The sums over one UTC hour, day or month, written in the same transaction as the records."""

    span = models.CharField(max_length=8, choices=Span)
    start = models.DateTimeField()
    requests = models.BigIntegerField(help_text="All but the refused.")
    refused_requests = models.BigIntegerField()
    failed_requests = models.BigIntegerField()
    estimated_requests = models.BigIntegerField()
    prompt_tokens = models.BigIntegerField()
    completion_tokens = models.BigIntegerField()
    cached_tokens = models.BigIntegerField()
    audio_ms = models.BigIntegerField(default=0, db_default=0)
    cost = models.BigIntegerField()
    pauses = models.BigIntegerField(default=0, db_default=0)
    moves = models.BigIntegerField(default=0, db_default=0)
    reclaimed_slot_ms = models.BigIntegerField(default=0, db_default=0)

    class Meta:
        abstract = True


class Rollup(Attributed, Sums):
    """Sums of usage for each key and person."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["span", "start", *DIMENSIONS], name="one_rollup")]
        # Without `day`, SQLite would sum by day from everyone's rows, which the unique index has in order.
        indexes = [
            models.Index(fields=["user_id", "span", "start", "day"], name="rollups_of_user"),
            models.Index(fields=["team", "span", "start", "day"], name="rollups_of_team"),
            models.Index(fields=["key", "span", "start", "day"], name="rollups_of_key"),
        ]

    def __str__(self) -> str:
        return f"{self.key} from {self.start}"


class TeamRollup(TeamAttributed, Sums):
    """Sums of usage without keys and people, which multiply the rows and which most reports omit."""

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["span", "start", *TEAM_DIMENSIONS], name="one_team_rollup")
        ]
        indexes = [
            models.Index(fields=["team", "span", "start", "day"], name="team_rollups_of_team"),
            # Every report asks whether there has ever been audio.
            models.Index(fields=["span"], condition=Q(audio_ms__gt=0), name="team_rollups_with_audio"),
        ]

    def __str__(self) -> str:
        return f"{self.team} from {self.start}"


class ScopeSpend(models.Model):
    """One scope's cost on one local day. Every scope has them, so a new budget counts earlier spend."""

    scope = models.CharField(max_length=200)
    day = models.DateField()
    model = models.CharField(max_length=200)
    grant = models.CharField(max_length=64, blank=True, default="", help_text="This scope's own, if any.")
    # The records' funding code, by which a repricing finds the grants that they were charged to.
    reported_grant = models.CharField(max_length=64, blank=True, default="", db_default="")
    cost = models.BigIntegerField()
    adjusted = models.BigIntegerField(default=0, db_default=0, help_text="The adjustments' part of the cost.")

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["scope", "day", "model", "grant", "reported_grant"], name="one_scope_spend"
            )
        ]
        # Ranking budgets sums every one's days, which this answers without a visit to the table.
        indexes = [models.Index(fields=["scope", "day", "cost"], name="costs_of_scope")]

    def __str__(self) -> str:
        return f"{self.scope} on {self.day}"


class Horizon(models.Model):
    """The time before which records may have been deleted. There is one row.

    It is stored, since the retention setting may have been shorter than it is now.
    """

    at = models.DateTimeField()

    def __str__(self) -> str:
        return str(self.at)


class StoredPosition(models.Model):
    """How far a spool file, or another source that may be read twice, has been stored.

    It moves in the same transaction as what is stored, and unlike a record it is never deleted.
    """

    source = models.TextField(primary_key=True)
    position = models.BigIntegerField(default=0)
    damaged = models.BooleanField(default=False, help_text="Whether anything in it had to be skipped.")

    def __str__(self) -> str:
        return f"{self.source} up to {self.position}"


class PoolUsage(models.Model):
    """An organisation's fair-share usage of a pool in one hour, to rank borrowers after a restart."""

    start = models.DateTimeField()
    pool = models.CharField(max_length=64)
    org = models.CharField(max_length=64)
    usage = models.BigIntegerField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["start", "pool", "org"], name="one_pool_usage")]

    def __str__(self) -> str:
        return f"{self.org} in {self.pool} from {self.start}"
