"""The tables of alerts, and of those that people have turned off."""

from django.db import models

from accounts.models import User
from budgets.models.budgets import Budget, Period


class Alert(models.Model):
    """One message about a budget. The row stays once sent, so that the same alert is not raised again."""

    class Event(models.TextChoices):
        SOFT_LIMIT = "budget.soft_limit"
        NEARLY_SPENT = "budget.nearly_spent"
        EXHAUSTED = "budget.exhausted"
        GRANT_EXPIRING = "budget.grant_expiring"

    class Channel(models.TextChoices):
        WEBHOOK = "webhook"
        SMTP = "smtp"

    budget = models.ForeignKey(Budget, models.CASCADE, related_name="alerts")
    event = models.CharField(max_length=32, choices=Event)
    period = models.CharField(max_length=8, choices=Period)
    period_start = models.DateTimeField()
    threshold = models.BigIntegerField(
        default=0, db_default=0, help_text="The amount or Unix time that it is about. A higher one is news."
    )
    channel = models.CharField(max_length=16, choices=Channel)
    content = models.JSONField()
    attempts = models.IntegerField(default=0)
    due_at = models.DateTimeField(null=True, db_index=True, help_text="Null once sent or given up.")
    sent_at = models.DateTimeField(null=True)
    last_error = models.CharField(max_length=200, blank=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["budget", "event", "period", "period_start", "threshold", "channel"], name="one_alert"
            )
        ]

    def __str__(self) -> str:
        return f"{self.event} by {self.channel}"


class MutedAlert(models.Model):
    """Something about which a person wants no mail."""

    class Topic(models.TextChoices):
        NEARLY_SPENT = "nearly_spent", "A budget nears its end"
        SPENT = "spent", "A budget is spent"
        GRANT_EXPIRING = "grant_expiring", "A grant is about to expire"
        OTHERS = "others", "Also when it is the budget of a person or a key in my care"

    user = models.ForeignKey(User, models.CASCADE, related_name="muted_alerts")
    topic = models.CharField(max_length=32, choices=Topic)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "topic"], name="muted_once")]

    def __str__(self) -> str:
        return self.topic
