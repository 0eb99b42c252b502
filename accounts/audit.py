"""Writes the audit log, a chain in which each entry's digest covers the entry before, and verifies it."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import orjson
from django.db import transaction
from django.utils import timezone

from accounts.actor import Actor
from accounts.models import AuditEntry, AuditHead, Organisation, Team
from accounts.models.audit import ALL_ORGS as ALL_ORGS


class BrokenChain(Exception):
    pass


class Event(NamedTuple):
    """What `record` takes, besides the actor."""

    action: str
    target: object
    within: Organisation | Team | Literal["*"] | None = None
    before: Mapping[str, Any] | None = None
    after: Mapping[str, Any] | None = None


def record(
    actor: Actor,
    action: str,
    target: object,
    *,
    within: Organisation | Team | Literal["*"] | None = None,
    before: Mapping[str, Any] | None = None,
    after: Mapping[str, Any] | None = None,
) -> AuditEntry:
    """Adds an entry. Call it inside the change's transaction. `within` decides who may read the entry.

    An action is written like `key.created`: the kind of the target, then what happened to it.
    """
    return record_all(actor, [Event(action, target, within, before, after)])[0]


@transaction.atomic(savepoint=False)
def record_all(actor: Actor, events: Iterable[Event]) -> list[AuditEntry]:
    """Adds an entry for each event, with a few queries in all."""
    head, entries = lock_head(), []
    for event in events:
        within = event.within
        org, team = (within.org, within) if isinstance(within, Team) else (within, None)
        entry = AuditEntry(
            number=head.number + 1,
            at=timezone.now(),
            actor=actor.name,
            actor_id=actor.user_id,
            surface=actor.surface,
            request_id=actor.request_id,
            action=event.action,
            target=str(event.target),
            org=str(org or ""),
            team=team.name if team else "",
            before=_as_stored(event.before),
            after=_as_stored(event.after),
        )
        entry.digest = entry.compute_digest(head.digest)
        head.number, head.digest = entry.number, entry.digest
        entries.append(entry)
    if entries:
        AuditEntry.objects.bulk_create(entries)
        AuditHead.objects.filter(pk=1).update(number=head.number, digest=head.digest)
    return entries


def lock_head() -> AuditHead:
    """Makes every other audited change wait until this transaction ends."""
    return AuditHead.objects.select_for_update().get_or_create(pk=1)[0]


def verify(kept: AuditHead | None = None) -> AuditHead:
    """Returns the head of the chain, or raises `BrokenChain` naming the first entry that is wrong.

    Whoever deletes the last entries can move the stored head back too. `kept`, an earlier head, shows that.
    """
    # The head is read before the entries, so that one written during the check does not seem missing.
    heads = [head for head in (AuditHead.objects.first(), kept) if head]
    last = AuditHead()
    for entry in AuditEntry.objects.order_by("number").iterator():
        if entry.number != last.number + 1:
            raise BrokenChain(f"entry {last.number + 1} is missing")
        expected = {head.digest for head in heads if head.number == entry.number}
        if expected | {entry.compute_digest(last.digest)} != {entry.digest}:
            hint = ", or the secret key is not the one that it was written with" if entry.number == 1 else ""
            raise BrokenChain(f"entry {entry.number} was altered{hint}")
        last.number, last.digest = entry.number, entry.digest
    if any(head.number > last.number for head in heads):
        raise BrokenChain(f"entry {last.number + 1} is missing")
    return last


def _as_stored(state: Mapping[str, Any] | None) -> Any:
    """The digest must cover what the database will give back, so dates and objects become text first."""
    return orjson.loads(orjson.dumps(state, default=str))
