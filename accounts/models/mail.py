from django.db import models
from django.utils import timezone

from accounts.models.addresses import MAX_ADDRESS_LENGTH
from accounts.models.people import User


class Mail(models.Model):
    """One message to one address, in the outbox. The row stays for a while, so that a repeat is known."""

    id = models.CharField(primary_key=True, max_length=64, editable=False)
    # Null for mail to a plain address.
    user = models.ForeignKey(User, models.CASCADE, null=True, blank=True, related_name="mails")
    address = models.CharField(max_length=MAX_ADDRESS_LENGTH, db_index=True)
    # What its sender counts it under, to bound mail of that kind.
    topic = models.CharField(max_length=64, blank=True)
    # The subject and the body, encrypted since they may hold a link's secret. Empty once sent or given up.
    sealed = models.TextField(blank=True)
    created_at = models.DateTimeField(default=timezone.now, db_index=True)
    # Null once sent or given up.
    due_at = models.DateTimeField(null=True, blank=True, db_index=True)
    give_up_at = models.DateTimeField()
    attempts = models.IntegerField(default=0)
    sent_at = models.DateTimeField(null=True, blank=True)
    last_error = models.CharField(max_length=300, blank=True)

    def __str__(self) -> str:
        return self.id
