"""Writes the audit log."""

from collections.abc import Mapping
from typing import Any

import orjson
from django.db import transaction
from django.utils import timezone

from accounts.actor import Actor
from accounts.models import AuditEntry, AuditHead, Organisation, Team


@transaction.atomic(savepoint=False)
def record(
    actor: Actor,
    action: str,
    target: object,
    *,
    within: Organisation | Team | None = None,
    before: Mapping[str, Any] | None = None,
    after: Mapping[str, Any] | None = None,
) -> AuditEntry:
    """Call it inside the change's own transaction. `within` decides who may read the entry.

    An action reads `key.created`; its first word and the target together name the object.
    """
    org, team = (within.org, within) if isinstance(within, Team) else (within, None)
    head = lock_head()
    entry = AuditEntry(
        number=head.number + 1,
        at=timezone.now(),
        actor=actor.name,
        actor_id=actor.user.pk if actor.user else None,
        surface=actor.surface,
        request_id=actor.request_id,
        action=action,
        target=str(target),
        org=org.name if org else "",
        team=team.name if team else "",
        before=_as_stored(before),
        after=_as_stored(after),
    )
    entry.digest = entry.compute_digest(head.digest)
    entry.save(force_insert=True)
    AuditHead.objects.filter(pk=1).update(number=entry.number, digest=entry.digest)
    return entry


def lock_head() -> AuditHead:
    """Holds back every other audited change until this transaction ends."""
    return AuditHead.objects.select_for_update().get_or_create(pk=1)[0]


def _as_stored(state: Mapping[str, Any] | None) -> Any:
    """The digest must cover what the database will give back, so dates and objects become text first."""
    return orjson.loads(orjson.dumps(state, default=str))
