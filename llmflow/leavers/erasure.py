"""Erases a person. Their account stays under a label, so that usage and the audit log still add up."""

import re
import secrets
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from django.db import transaction
from django.db.models import Max

from accounts import audit, mail, rights
from accounts.actor import Actor
from accounts.changes import EVERYTHING, announce
from accounts.models import AuditEntry, Erasure, Key, User
from accounts.scim.models import Resource, ResourceKind, chunks
from accounts.services import cascade, people
from accounts.services.base import conflict, locked_as
from budgets.ledger import erased
from budgets.models import Budget
from llmflow.core.request_ids import new_request_id
from llmflow.core.spelling import fold
from llmflow.leavers.columns import TABLES
from llmflow.leavers.redaction import Redactor, whole_words
from llmflow.leavers.traces import Traces, traces_of

MAX_LISTED = 50


def check_may_erase(actor: Actor, user: User) -> None:
    rights.require(rights.may_manage_users(actor), "erase people")
    rights.require(actor.user != user, "erase yourself; ask another gateway admin")


def erase(actor: Actor, user: User) -> None:
    """All or nothing, but for what `budgets.ledger.after_erasure` finishes. It disables them first."""
    check_may_erase(actor, user)
    # Nobody can be given such a name. It is random, since nobody must hold one that folds alike.
    label = f"<erased {secrets.token_hex(4)}>"
    # Reading the whole log takes long, so it is done before taking the lock.
    read_to = AuditEntry.objects.aggregate(last=Max("number", default=0))["last"]
    early = Redactor(traces_of(user), label)
    found = [entry.number for entry in audit.entries(number__lte=read_to) if early.may_concern(entry)]
    with locked_as(actor, user) as actor:
        check_may_erase(actor, user)
        people.check_not_erased(user)
        redactor = Redactor(traces := traces_of(user), label)
        if traces != early.traces:
            found, read_to = [], 0
        # These entries are rewritten too, so the one that records the erasure must not share their ID.
        disabling = replace(actor, request_id=new_request_id())
        people.disable_user(disabling, user)
        while cascade.end_leftovers(disabling, cascade.leftovers_of(user)):
            pass
        _redact_audit_log(redactor, found, read_to)
        Erasure.objects.create(user=user, had_identity=bool(traces.identities))
        _forget_in_scim(traces)
        mail.rewrite_waiting(redactor.text)
        for table in TABLES:
            table.erase(redactor)
        _replace_keys(user)
        User.objects.filter(pk=user.pk).update(
            name=label, name_is_unproven=False, home_org=None, last_login=None
        )
        user.refresh_from_db()
        audit.record(actor, "user.erased", user)
        announce(EVERYTHING)
        transaction.on_commit(lambda: erased.rewrite_stored(user.pk), robust=True)


def namesakes(user: User) -> list[str]:
    """What else bears one of the person's names or addresses. It is not theirs, so erasure leaves it."""
    return list(islice(_namesakes(traces_of(user)), MAX_LISTED))


def _namesakes(traces: Traces) -> Iterator[str]:
    words = {fold(word) for word in traces.words}
    for other in User.objects.exclude(pk=traces.user.pk).values_list("name", flat=True):
        # A person whose name went to someone else has it still, with a suffix.
        if words & {fold(other), fold(other.rpartition("+")[0])}:
            yield f"the person {other}"
    pattern = re.compile(whole_words(traces.words), re.IGNORECASE)
    for table in TABLES:
        yield from table.labels_matching(pattern)


def _redact_audit_log(redactor: Redactor, found: list[int], read_to: int) -> None:
    candidates = [*AuditEntry.objects.in_bulk(found).values(), *audit.entries(number__gt=read_to)]
    changed = {new.number: new for old in candidates if (new := redactor.entry(old))}
    # A request's ID is the one part of an entry that cannot be guessed. While any entry keeps it, whoever
    # has the secret key could try names against the old digest.
    new_ids = {entry.request_id: new_request_id() for entry in changed.values() if entry.request_id}
    for some in chunks(new_ids):
        for entry in AuditEntry.objects.filter(request_id__in=some):
            changed.setdefault(entry.number, entry).request_id = new_ids[entry.request_id]
    try:
        audit.rewrite(list(changed.values()))
    except audit.BrokenChain as error:
        raise conflict(
            "user",
            f"Nothing was erased, since the audit log does not verify: {error}. Rewriting it would hide "
            "that. The operator can look into it, and then run `llmflow audit new-chain`.",
        ) from None


def _forget_in_scim(traces: Traces) -> None:
    # Imported here, so that a gateway without SCIM does not pay for loading its libraries at each start.
    from accounts.scim.schemas import ENTERPRISE
    from accounts.scim.services.base import delete_resource, save_resource

    for resource in Resource.objects.filter(person=traces.user):
        delete_resource(resource)
    for resource in Resource.objects.filter(
        terms__path__startswith=f"{ENTERPRISE.lower()}:manager"
    ).distinct():
        employment = resource.document[ENTERPRISE]
        manager = employment["manager"]
        # Two people may have one full name, so that decides only where there is no ID.
        given = [manager["value"]] if manager.get("value") else manager.values()
        if traces.own_words & {fold(str(value)) for value in given}:
            del employment["manager"]
            save_resource(resource, ResourceKind.USER, resource.document, "userName")


def _replace_keys(user: User) -> None:
    """Leaves nothing by which a secret or a subject could be matched."""
    for key_id in user.keys.exclude(secret_hash=None).values_list("pk", flat=True):
        Key.objects.filter(pk=key_id).update(
            secret_hash=secrets.token_hex(32), previous_secret_hash=None, next_secret_hash=None
        )
    old_ids = list(user.keys.filter(secret_hash=None).values_list("pk", flat=True))
    for key in Key.objects.filter(pk__in=old_ids)[:1]:
        key.pk, key.revoked_at = erased.erased_key_id(user.pk), key.revoked_at or user.disabled_at
        key.save(force_insert=True)
        for budget in Budget.objects.filter(key__in=old_ids):
            budget.key, budget.scope = key, f"key:{key.pk}"
            if key.budgets.filter(model=budget.model, label=budget.label).exists():
                budget.delete()
            else:
                budget.save()
    Key.objects.filter(pk__in=old_ids).delete()
