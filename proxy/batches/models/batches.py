import secrets
from datetime import datetime
from typing import Any, Self

import orjson
from django.db import models
from django.utils import timezone

from accounts.models import Key
from proxy.batches.models.files import File
from proxy.batches.models.owned import Owned, OwnedQuerySet

COMPLETION_WINDOW = "24h"


def new_batch_id() -> str:
    return f"batch_{secrets.token_hex(12)}"


class Status(models.TextChoices):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    FINALIZING = "finalizing"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


OPEN = (Status.VALIDATING, Status.IN_PROGRESS, Status.FINALIZING, Status.CANCELLING)
CANCELLABLE = (Status.VALIDATING, Status.IN_PROGRESS)


class BatchQuerySet(OwnedQuerySet["Batch"]):
    def unfinished(self) -> Self:
        """Those that are open, or whose results have yet to be removed."""
        return self.filter(lease_until__isnull=False)


class Batch(Owned):
    Status = Status

    id = models.CharField(primary_key=True, max_length=64, default=new_batch_id, editable=False)
    # The key that pays. Erasure deletes a synthetic one.
    key = models.ForeignKey(Key, models.SET_NULL, null=True, related_name="+")
    # Those that the client chose when it submitted the batch.
    tags = models.TextField(blank=True)
    endpoint = models.CharField(max_length=64)
    model = models.CharField(max_length=200, blank=True)
    sealed_metadata = models.BinaryField(default=b"")
    # Set while the batch is open, which keeps the file even if it is deleted or expires.
    input = models.ForeignKey(File, models.PROTECT, null=True, related_name="batches")
    input_file_id = models.CharField(max_length=64)
    output_file_id = models.CharField(max_length=64, blank=True)
    error_file_id = models.CharField(max_length=64, blank=True)
    output_seconds = models.PositiveIntegerField(null=True)

    status = models.CharField(max_length=16, choices=Status, default=Status.VALIDATING)
    # Why it failed, or was cancelled without being asked, as OpenAI lists that.
    problems = models.JSONField(default=list)
    # An error's code and its message, while that keeps the next line from starting.
    waits_for = models.CharField(max_length=64, blank=True)
    why_waiting = models.TextField(blank=True)

    total = models.PositiveIntegerField(default=0)
    completed = models.PositiveIntegerField(default=0)
    failed = models.PositiveIntegerField(default=0)
    input_tokens = models.BigIntegerField(default=0)
    cached_tokens = models.BigIntegerField(default=0)
    output_tokens = models.BigIntegerField(default=0)
    reasoning_tokens = models.BigIntegerField(default=0)
    cost = models.BigIntegerField(default=0, help_text="Nano-GPU-hours.")
    result_bytes = models.BigIntegerField(default=0)

    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField(db_index=True)
    in_progress_at = models.DateTimeField(null=True)
    finalizing_at = models.DateTimeField(null=True)
    cancelling_at = models.DateTimeField(null=True)
    completed_at = models.DateTimeField(null=True)
    failed_at = models.DateTimeField(null=True)
    expired_at = models.DateTimeField(null=True)
    cancelled_at = models.DateTimeField(null=True)

    # After this time any replica may take the batch. Null once nothing is left to do.
    lease_until = models.DateTimeField(null=True, default=timezone.now, db_index=True)
    lease_holder = models.CharField(max_length=32, blank=True)
    # It rises each time that the batch is taken, and every write by its holder has to name it.
    lease_number = models.PositiveIntegerField(default=0)

    objects = BatchQuerySet.as_manager()

    class Meta:
        verbose_name_plural = "batches"

    def __str__(self) -> str:
        return self.id

    @property
    def is_open(self) -> bool:
        return self.status in OPEN

    @property
    def ended_at(self) -> datetime | None:
        return self.completed_at or self.failed_at or self.expired_at or self.cancelled_at

    @property
    def metadata(self) -> dict[str, str] | None:
        # A batch whose key is lost must not keep its owner from listing the others.
        if not (self.sealed_metadata and self.has_key):
            return None
        pairs: dict[str, str] = orjson.loads(self.open(self.sealed_metadata, "metadata"))
        return pairs

    def describe(self) -> dict[str, Any]:
        times = ("created_at", "expires_at", *(f"{status}_at" for status in Status.values[1:]))
        return {
            "id": self.id,
            "object": "batch",
            "endpoint": self.endpoint,
            "model": self.model or None,
            "input_file_id": self.input_file_id,
            "completion_window": COMPLETION_WINDOW,
            "status": self.status,
            "waiting": {"code": self.waits_for, "message": self.why_waiting} if self.waits_for else None,
            "errors": {"object": "list", "data": self.problems} if self.problems else None,
            "output_file_id": self.output_file_id or None,
            "error_file_id": self.error_file_id or None,
            **{name: _seconds(getattr(self, name)) for name in times},
            "request_counts": {"total": self.total, "completed": self.completed, "failed": self.failed},
            "usage": {
                "input_tokens": self.input_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens},
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": self.input_tokens + self.output_tokens,
            },
            "metadata": self.metadata,
        }


class LineResult(models.Model):
    """One line of an output or error file, from when it is known until its batch has written those files."""

    batch = models.ForeignKey(Batch, models.CASCADE, related_name="results", db_index=False)
    # Of its request's line in the input file.
    number = models.PositiveIntegerField()
    has_failed = models.BooleanField()
    size = models.PositiveIntegerField()
    sealed = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["batch", "number"], name="one_result_for_a_line")]

    def __str__(self) -> str:
        return f"line {self.number}"


def _seconds(moment: datetime | None) -> int | None:
    return int(moment.timestamp()) if moment else None
