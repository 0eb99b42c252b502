from django.db import models

from accounts.models.people import User

# The target of the one audit entry that sums up each import.
IMPORT_TARGET = "imported accounts"
IMPORTED_KEY_ID_PREFIX = "imported-"


class ImportedItem(models.Model):
    """What an import brought in, so that the next one doubles nothing and undoes nobody's work."""

    source = models.CharField(max_length=64)
    kind = models.CharField(max_length=16)
    # A keyed hash of what the source knows it by, which may be a person's name.
    fingerprint = models.CharField(max_length=64)
    # Erasure empties this and leaves the row, so that the person is not imported again.
    user = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="+")
    # The IDs of what it became here, and the terms that the source last gave it.
    state = models.JSONField(default=dict)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["source", "kind", "fingerprint"], name="imported_once")
        ]

    def __str__(self) -> str:
        return f"{self.kind} from {self.source}"
