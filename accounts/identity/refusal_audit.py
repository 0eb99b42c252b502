"""Writes refused sign-ins to the audit log. The log is never pruned, so their number is bounded."""

from datetime import timedelta

from django.utils import timezone

from accounts import audit
from accounts.actor import Actor
from accounts.identity import linking, reach
from accounts.identity.subjects import ProviderSubject
from accounts.models import AuditEntry
from accounts.models.user_names import MAX_LENGTH
from accounts.services.base import locked_transaction

ACTION = "user.sign_in_refused"
PERIOD = timedelta(hours=1)
# The most entries in a period for subjects with no account. In a federation, very many people can try.
MAX_UNLINKED = 20
# Only this many of the latest entries are searched, since the log has no index by time or action.
ENTRIES_READ = 1000


def record_refusal(actor: Actor, subject: ProviderSubject, reason: str) -> None:
    """Call it only with a verified subject. The same refusal is recorded once in a period."""
    identity = linking.identity_of(subject)
    if identity and not reach.controls(subject.org, identity.user):
        identity = None
    after = {"issuer": subject.issuer, "subject": subject.id, "linked": bool(identity), "reason": reason}
    with locked_transaction():
        latest = AuditEntry.objects.filter(number__gt=audit.lock_head().number - ENTRIES_READ)
        refusals = latest.filter(action=ACTION, at__gt=timezone.now() - PERIOD)
        recent = [entry.after or {} for entry in refusals]
        has_room = identity or sum(not entry["linked"] for entry in recent) < MAX_UNLINKED
        if has_room and after not in recent:
            target = identity.user if identity else reach.usual_name(subject.org, subject.name)[:MAX_LENGTH]
            audit.record(actor, ACTION, target, within=subject.org, after=after)
