import secrets
from datetime import UTC, datetime
from typing import Any, Self

from django.db import models
from django.utils import timezone

from proxy.batches.models.owned import Owned, OwnedQuerySet

# The expiry of a deleted file, which is past on every replica's clock.
DELETED = datetime(1970, 1, 1, tzinfo=UTC)
# With these values nobody can read a file any more, and a job removes its parts and its row.
DESTROYED = {"expires_at": DELETED, "sealed_key": b"", "sealed_with": "", "sealed_name": b""}


def new_file_id() -> str:
    return f"file-{secrets.token_hex(12)}"


class FileQuerySet(OwnedQuerySet["File"]):
    def available(self) -> Self:
        return self.filter(is_draft=False, expires_at__gt=timezone.now())

    def being_written(self) -> Self:
        return self.filter(is_draft=True, expires_at__gt=timezone.now())

    def undestroyed(self) -> Self:
        return self.exclude(sealed_with="")

    def unused(self) -> Self:
        """Those that no running batch reads."""
        return self.filter(batches=None)


class File(Owned):
    """The row comes before the first part is stored and goes after the last, so no part is forgotten."""

    class Purpose(models.TextChoices):
        INPUT = "batch"
        OUTPUT = "batch_output"

    id = models.CharField(primary_key=True, max_length=64, default=new_file_id, editable=False)
    purpose = models.CharField(max_length=16, choices=Purpose)
    sealed_name = models.BinaryField(default=b"")
    # Of a draft, what it has reserved.
    bytes = models.BigIntegerField(default=0)
    parts = models.PositiveIntegerField(default=0)
    is_draft = models.BooleanField(default=True)
    created_at = models.DateTimeField(default=timezone.now)
    # A draft's is minutes away, and its writer keeps moving it on.
    expires_at = models.DateTimeField(db_index=True)

    objects = FileQuerySet.as_manager()

    def __str__(self) -> str:
        return self.id

    @property
    def filename(self) -> str:
        return self.open(self.sealed_name, "name").decode()

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": "file",
            "bytes": self.bytes,
            "created_at": int(self.created_at.timestamp()),
            "expires_at": int(self.expires_at.timestamp()),
            # A file whose key is lost must not keep its owner from listing the others.
            "filename": self.filename if self.has_key else "",
            "purpose": self.purpose,
            "status": "processed" if self.has_key else "error",
        }


class StorageMark(models.Model):
    """The one row. The storage that holds the files has an empty file of this name."""

    name = models.CharField(max_length=64)

    def __str__(self) -> str:
        return self.name
