"""How each organisation's share was honoured, which servers have joined or been drained, and the notices.

Like the ledger, these hold names and not foreign keys.
"""

from typing import Any, Self

from django.db import models
from django.db.models import Sum
from django.utils import timezone

from accounts.actor import Actor
from accounts.models import Names, Organisation
from budgets.reports.ranges import Days

MAX_URL_LENGTH = 300
MAX_NOTICE_LENGTH = 300
SLOT_SECONDS = ("entitled", "received", "lent", "borrowed", "outage", "overcommit")


class ShareHourQuerySet(models.QuerySet["ShareHour"]):
    def visible_to(self, actor: Actor) -> Self:
        if actor.sees_everything:
            return self
        visible = Organisation.objects.visible_to(actor).values_list("name", flat=True)
        return self.filter(org__in=Names.load().every("org", *visible))

    def during(self, days: Days) -> Self:
        return self.filter(day__gte=days.start, day__lt=days.end)

    def totals(self, *group_by: str) -> list[dict[str, Any]]:
        """The slot-seconds summed for each value of the given fields: any of start, pool and org."""
        names = Names.load()
        groups = {f"current_{field}": names.current_in_sql(field) for field in group_by}
        rows = self.annotate(**groups).values_list(*groups)
        sums = rows.annotate(*[Sum(name) for name in SLOT_SECONDS]).order_by(*groups)
        return [dict(zip((*group_by, *SLOT_SECONDS), row, strict=True)) for row in sums]


class ShareHour(models.Model):
    """An organisation's slot-seconds in one pool and one UTC hour, or its part on each side of midnight."""

    start = models.DateTimeField()
    day = models.DateField(db_index=True, help_text="In the billing zone of the time.")
    pool = models.CharField(max_length=64)
    org = models.CharField(max_length=64)
    entitled = models.FloatField(help_text="Its reservation, as far as it had demand for it.")
    received = models.FloatField(help_text="All that it held, the borrowed included.")
    lent = models.FloatField(help_text="What others held of its reservation.")
    borrowed = models.FloatField(help_text="What it held beyond its reservation.")
    outage = models.FloatField(default=0, help_text="What else it was entitled to, had all servers worked.")
    overcommit = models.FloatField(default=0, help_text="What it borrowed that no organisation lent.")

    objects = ShareHourQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["start", "day", "pool", "org"], name="one_share_hour")]

    def __str__(self) -> str:
        return f"{self.org} in {self.pool} from {self.start}"


class JoinedServer(models.Model):
    """A server is in the catalogue for as long as it has a row. `proxy.engines.leases` deletes the rows."""

    name = models.CharField(max_length=64, unique=True)
    model = models.CharField(max_length=200)
    base_url = models.CharField(max_length=MAX_URL_LENGTH, unique=True)
    max_active = models.PositiveIntegerField(null=True)
    lease = models.FloatField(help_text="In seconds.")
    expires_at = models.DateTimeField(help_text="When its lease runs out.")
    ends_at = models.DateTimeField(null=True, help_text="When its job ends.")
    drain = models.BooleanField(default=False, help_text="Whether it has asked for that itself.")

    def __str__(self) -> str:
        return f"{self.model}/{self.name}"


class Drain(models.Model):
    """A gateway admin's order that a server gets no work."""

    base_url = models.TextField(unique=True)
    # By these two, a joined server that renews too late is told from a new job at its address.
    joined_as = models.CharField(max_length=64, blank=True)
    ends_at = models.DateTimeField(null=True)
    missing_since = models.DateTimeField(null=True, help_text="When its server left the catalogue.")

    def __str__(self) -> str:
        return self.base_url


class NoticeQuerySet(models.QuerySet["Notice"]):
    def standing(self) -> Self:
        """Those that have not ended, the earliest first."""
        return self.filter(ends_at__gt=timezone.now()).order_by("starts_at", "pk")


class Notice(models.Model):
    """A gateway admin's word of maintenance. It informs, and takes nothing out of service."""

    text = models.CharField(max_length=MAX_NOTICE_LENGTH)
    model = models.CharField(max_length=200, blank=True, help_text="Empty for the whole gateway.")
    starts_at = models.DateTimeField()
    ends_at = models.DateTimeField()

    objects = NoticeQuerySet.as_manager()

    def __str__(self) -> str:
        return f"notice {self.pk}"
