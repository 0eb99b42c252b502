"""The table of corrections to what was charged. Records themselves are never edited."""

from django.db import models
from django.utils import timezone

from budgets.models.usage import Attributed


class Adjustment(Attributed):
    """A credit or a charge. It counts under each scope that its columns name, and is in no rollup.

    Save it with `budgets.ledger.adjustments.store_adjustments`, or budgets will not count it.
    """

    scope = models.CharField(max_length=200, help_text="The scope that was named for correction.")
    cost = models.BigIntegerField(help_text="Nano-GPU-hours. A credit is negative.")
    reason = models.CharField(max_length=500)
    correction = models.CharField(
        max_length=64, blank=True, db_index=True, help_text="Shared by the rows that were made together."
    )
    booked_on = models.DateField(db_index=True, help_text="When reports count it. Budgets count it on `day`.")
    repriced_from = models.DateField(null=True, blank=True)
    repriced_to = models.DateField(null=True, blank=True)
    created_at = models.DateTimeField(default=timezone.now)
    created_by = models.CharField(max_length=320, blank=True)

    class Meta:
        indexes = [models.Index(fields=["day"], name="adjustments_by_day")]

    def __str__(self) -> str:
        return f"{self.scope} on {self.day}"
