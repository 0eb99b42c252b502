"""Writes the audit log, a chain in which each entry's digest covers the entry before, and verifies it.

An erasure rewrites entries and leaves their digests, so that the chain, and any head that was saved, still
hold. A voucher, appended with the change, gives each such entry a second digest, of what it says now.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from llmflow.core.request_ids import new_request_id
from llmflow.core.secret_key import SecretKey

Row = TypeVar("Row", AuditEntry, AuditHead)

PAGE_ROWS = 2000
ENTRIES_PER_VOUCHER = 250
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
    head, added = lock_head(), []
    # An erasure replaces the ID. Without that unknown, a guessed name could be tested against the digest.
    request_id = actor.request_id or new_request_id()
    for event in events:
        within = event.within
        org, team = (within.org, within) if isinstance(within, Team) else (within, None)
        entry = AuditEntry(
            number=head.number + 1,
            at=timezone.now(),
            actor=actor.name,
            actor_id=actor.user_id,
            surface=actor.surface,
            request_id=request_id,
            action=event.action,
            target=str(event.target),
            org=str(org or ""),
            team=team.name if team else "",
            before=_as_stored(event.before),
            after=_as_stored(event.after),
        )
        entry.digest = entry.compute_digest(head.digest)
        head.number, head.digest = entry.number, entry.digest
        added.append(entry)
    if added:
        AuditEntry.objects.bulk_create(added)
        AuditHead.objects.filter(pk=1).update(number=head.number, digest=head.digest)
    return added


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
    while True:
        vouched = _vouched()
        try:
            return _verify(kept, key, vouched)
        except BrokenChain:
            # Otherwise an erasure has rewritten entries during the check.
            if _vouched() == vouched:
                raise


def _verify(kept: AuditHead | None, key: SecretKey, vouched: Mapping[int, str]) -> AuditHead:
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
        fits_heads = all(head.digest == entry.digest for head in heads if head.number == entry.number)
        if not (fits_heads and _is_intact(entry, last.digest, vouched, key.value)):
            hint = ", or one before it," if entry.number == start else ""
            raise BrokenChain(f"entry {entry.number}{hint} was altered")
        last.number, last.digest = entry.number, entry.digest
    if any(head.number > last.number for head in heads):
        raise BrokenChain(f"entry {last.number + 1} is missing")
    return last


@transaction.atomic(savepoint=False)
def rewrite(changed: Sequence[AuditEntry]) -> None:
    """Stores entries whose text has been changed, and vouches for them.

    Raises `BrokenChain` if one of them had been altered, since vouching for it would hide that.
    """
    lock_head()
    start, vouched, numbers = chain_start(), _vouched(), {entry.number for entry in changed}
    # The entries before a new chain are covered by its first one.
    covering = sorted({max(number, start) for number in numbers})
    stored = AuditEntry.objects.in_bulk({*covering, *(number - 1 for number in covering)})
    previous = {number: stored[number - 1].digest if number - 1 in stored else "" for number in covering}
    if start in previous:
        previous[start] = _seal(start, None)
    for number in covering:
        if not _is_intact(stored[number], previous[number], vouched, None):
            raise BrokenChain(f"entry {number}, or one before it, was altered")
    text = ["actor", "request_id", "target", "before", "after"]
    AuditEntry.objects.bulk_create(
        changed, ENTRIES_PER_VOUCHER, update_conflicts=True, update_fields=text, unique_fields=["number"]
    )
    if start in previous:
        previous[start] = _seal(start, None)
    vouchers = []
    for first in range(0, len(covering), ENTRIES_PER_VOUCHER):
        some = AuditEntry.objects.filter(number__in=covering[first : first + ENTRIES_PER_VOUCHER])
        digests = {str(entry.number): _second_digest(entry, previous[entry.number], None) for entry in some}
        vouchers.append(Event(VOUCHER, "audit log", after={"digests": digests}))
    # In nobody's name, so that no later erasure has to rewrite a voucher.
    record_all(Actor.operator("erasure", "system"), vouchers)


def entries(**conditions: Any) -> Iterator[AuditEntry]:
    """Oldest first, a page at a time."""
    return _stored(AuditEntry, **conditions)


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


def _vouched() -> dict[int, str]:
    """Each rewritten entry's latest second digest. They are keyed, so a false voucher can give none."""
    vouched: dict[int, str] = {}
    for voucher in _stored(AuditEntry, target="audit log", action=VOUCHER, number__gt=chain_start()):
        try:
            vouched |= {int(number): digest for number, digest in voucher.after["digests"].items()}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise BrokenChain(f"entry {voucher.number} was altered") from None
    return vouched


def _is_intact(entry: AuditEntry, previous: str, vouched: Mapping[int, str], key: str | None) -> bool:
    if entry.number in vouched:
        return vouched[entry.number] == _second_digest(entry, previous, key)
    return entry.digest == entry.compute_digest(previous, key)


def _second_digest(entry: AuditEntry, previous: str, key: str | None) -> str:
    return entry.compute_digest(f"rewritten {previous} {entry.digest}", key)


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
