"""Writes the audit log, a chain in which each entry's digest covers the entry before, and verifies it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import orjson
from django.conf import settings
from django.db import transaction
from django.db.models import Max
from django.utils import timezone

from accounts.actor import Actor
from accounts.models import AuditEntry, AuditHead, Organisation, Team
from accounts.models.audit import ALL_ORGS as ALL_ORGS
from llmflow.core import secret_key
from llmflow.core.db.migrations import existing_columns
from llmflow.core.secret_key import SecretKey

Row = TypeVar("Row", AuditEntry, AuditHead)

PAGE_ROWS = 2000
NEW_CHAIN = "audit.chain_begun"
VOUCHER = "audit.entries_rewritten"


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
    """Makes every other audited change wait until this transaction ends. Raises `WrongKey`."""
    head = AuditHead.objects.select_for_update().get_or_create(pk=1)[0]
    if head.key_fingerprint != secret_key.fingerprint(settings.SECRET_KEY):
        # Under the lock, so that of two replicas that start on a new database, only the first makes a key.
        check_key()
        head.key_fingerprint = secret_key.fingerprint(secret_key.current_or_new())
        head.save(update_fields=["key_fingerprint"])
    return head


def claim_key() -> None:
    """Ties a database that has no key yet to this process's, or raises `WrongKey` if it has another."""
    head = AuditHead.objects.first()
    # Without the write lock if all is well, so that a replica can start while another makes a long change.
    if not head or head.key_fingerprint != secret_key.fingerprint(settings.SECRET_KEY):
        with transaction.atomic():
            lock_head()


def check_key(key: SecretKey | None = None) -> None:
    """Raises `WrongKey` unless the key, by default this process's, may write. Reads any version's tables."""
    key, head = key or secret_key.current(), _stored_head()
    if head.key_fingerprint:
        _check_fingerprint(head, key)
        return
    try:
        verify(key=key)
    except BrokenChain as error:
        raise key.refusal(f"the audit log does not verify with this secret key ({error})") from None


def verify(kept: AuditHead | None = None, key: SecretKey | None = None) -> AuditHead:
    """Returns the head of the chain, or raises `BrokenChain` naming the first entry that is wrong.

    Whoever deletes the last entries can move the stored head back too. `kept`, an earlier head, shows that.
    """
    key = key or secret_key.current()
    # The head is read before the entries, so that one written during the check does not seem missing.
    heads = [head for head in (_stored_head(), kept) if head]
    _check_fingerprint(heads[0], key)
    start, last = chain_start(), AuditHead()
    if start:
        last = AuditHead(number=start - 1, digest=_seal(start, key.value))
        if kept and kept.number < start and not reaches(kept):
            raise BrokenChain(f"entry {kept.number} is missing or was altered")
    for entry in _stored(AuditEntry, number__gte=start):
        if entry.number != last.number + 1:
            raise BrokenChain(f"entry {last.number + 1} is missing")
        expected = {head.digest for head in heads if head.number == entry.number}
        if expected | {entry.compute_digest(last.digest, key.value)} != {entry.digest}:
            hint = ", or one before it," if entry.number == start else ""
            raise BrokenChain(f"entry {entry.number}{hint} was altered")
        last.number, last.digest = entry.number, entry.digest
    if any(head.number > last.number for head in heads):
        raise BrokenChain(f"entry {last.number + 1} is missing")
    return last


def reaches(head: AuditHead) -> bool:
    """Whether this log goes on from the one that had that head."""
    return not head.number or any(_stored(AuditEntry, number=head.number, digest=head.digest))


@transaction.atomic
def begin_new_chain(actor: Actor) -> None:
    """For a lost key or a broken log. The new chain's first entry covers the old entries as they are now."""
    head = AuditHead.objects.select_for_update().get_or_create(pk=1)[0]
    key = secret_key.current_or_new()
    head.number = max(head.number, AuditEntry.objects.aggregate(last=Max("number", default=0))["last"])
    head.digest, head.key_fingerprint = _seal(head.number + 1, key), secret_key.fingerprint(key)
    head.save()
    record(actor, NEW_CHAIN, "audit log")


def chain_start() -> int:
    """The number of the entry with which a new chain last began, or 0."""
    return max(
        (entry.number for entry in _stored(AuditEntry, target="audit log", action=NEW_CHAIN)), default=0
    )


def _seal(start: int, key: str | None) -> str:
    seal = ""
    for entry in _stored(AuditEntry, number__lt=start):
        seal = entry.compute_digest(seal + entry.digest, key)
    return seal


def _check_fingerprint(head: AuditHead, key: SecretKey) -> None:
    if key.value is None:
        if head.key_fingerprint or head.number or any(_stored(AuditEntry)):
            raise key.refusal("the database has a secret key, and it is missing here")
    elif head.key_fingerprint not in ("", secret_key.fingerprint(key.value)):
        raise key.refusal("the database belongs to another secret key")


def _stored_head() -> AuditHead:
    return next(_stored(AuditHead), AuditHead())


def _stored(table: type[Row], **conditions: Any) -> Iterator[Row]:
    """Reads only the columns that exist, since a key is checked before it may run a migration."""
    columns = existing_columns(table._meta.db_table)
    if names := [field.attname for field in table._meta.fields if field.column in columns]:
        # In pages, since a cursor on the server would not last behind PgBouncer.
        rest = every = table._default_manager.filter(**conditions).order_by("pk").values(*names)
        while page := [table(**row) for row in rest[:PAGE_ROWS]]:
            yield from page
            if len(page) < PAGE_ROWS:
                return
            rest = every.filter(pk__gt=page[-1].pk)


def _as_stored(state: Mapping[str, Any] | None) -> Any:
    """The digest must cover what the database will give back, so dates and objects become text first."""
    return orjson.loads(orjson.dumps(state, default=str))
