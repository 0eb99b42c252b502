"""Refused logins in the audit log. It is kept for good, so only so many of them get there."""

from datetime import timedelta

from django.utils import timezone

from accounts import audit
from accounts.actor import Actor
from accounts.identity import linking
from accounts.identity.linking import Subject
from accounts.models import AuditEntry
from accounts.services.base import locked_transaction

ACTION = "user.sign_in_refused"
PERIOD = timedelta(hours=1)
# In one period. Behind a federation, anyone at any of its institutions can get this far.
MAX_STRANGERS = 20
# The log has no index by time or action, so only its end is read.
ENTRIES_READ = 1000


def record_refusal(actor: Actor, subject: Subject, reason: str) -> None:
    """For a subject that the provider has vouched for. The same refusal is recorded once in a period."""
    identity = linking.identity_of(subject)
    after = {"issuer": subject.issuer, "subject": subject.id, "linked": bool(identity), "reason": reason}
    with locked_transaction():
        latest = AuditEntry.objects.filter(number__gt=audit.lock_head().number - ENTRIES_READ)
        refusals = latest.filter(action=ACTION, at__gt=timezone.now() - PERIOD)
        recent = [entry.after or {} for entry in refusals]
        has_room = identity or sum(not entry["linked"] for entry in recent) < MAX_STRANGERS
        if has_room and after not in recent:
            audit.record(actor, ACTION, identity.user if identity else subject.name, after=after)
