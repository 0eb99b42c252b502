"""How each organisation's share was honoured. Like the ledger, it holds names and not foreign keys."""

from typing import Any, Self

from django.db import models
from django.db.models import Sum

from accounts.actor import Actor
from accounts.models import Names, Organisation
from budgets.reports.ranges import Days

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
