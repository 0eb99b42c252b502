"""Decides whether a subject or a SCIM user is a person whom the gateway knows already.

A name proves nothing by itself, since many providers let people choose theirs.
"""

from typing import Any

from django.db.models import QuerySet
from django.utils import timezone

from accounts.identity.subjects import ProviderSubject
from accounts.models import User
from llmflow.core import config
from llmflow.core.spelling import are_alike, fold, lower_case


def may_open(user: User, subject: ProviderSubject) -> bool:
    """Whether a subject's first sign-in may be linked to this person without an admin."""
    identities = list(user.identities.all())
    if subject.address and any(identity.address == subject.address for identity in identities):
        return True
    # Whoever chose this name would share the account, and all that its real owner is given.
    if user.name_is_unproven and identities:
        return False
    if subject.is_assigned(user.name):
        return True
    pushed = getattr(user, "provisioned", None)
    if pushed and not pushed.adopted_as:
        if agrees(pushed.document, subject.id, subject.address):
            return True
        is_contradicted = subject.address and addresses_in(pushed.document)
        is_in_use = any(identity.issuer in issuers() for identity in identities)
        return are_alike(pushed.document["userName"], subject.name) and not (is_contradicted or is_in_use)
    # A sign-in may have chosen this name, and a push may have changed it since it took the person over.
    is_admins_choice = not identities and (not pushed or are_alike(pushed.adopted_as, user.name))
    return is_admins_choice and subject.proves(user.name)


def may_adopt(user: User, document: dict[str, Any]) -> bool:
    """Whether a SCIM user with this person's name may be taken for them without an admin."""
    if identities := list(user.identities.all()):
        return any(agrees(document, identity.subject, identity.address) for identity in identities)
    if not are_alike(user.name, document["userName"]):
        return False
    can_sign_in = user.tokens.live().exists() or user.sessions.filter(expires_at__gt=timezone.now()).exists()
    return not can_sign_in or ("@" in user.name and not user.name_is_unproven)


def likeliest_person(subject: ProviderSubject) -> User | None:
    """Who a new subject seems to be. Its ID comes first, since that is all that nobody can choose."""
    if _is_distinctive(subject.id) and (known := _created_by_scim_with("externalid", subject.id)):
        return known
    named = User.objects.filter(provisioned__adopted_as="", provisioned__folded_name=fold(subject.name))
    if namesake := User.objects.named(subject.name).first() or named.first():
        return namesake
    known = _created_by_scim_with("emails.value", subject.address) if subject.address else None
    # Someone may have a second account with the same address, though not as a way back in once disabled.
    is_second = known and not known.disabled and known.identities.filter(issuer=subject.issuer).exists()
    return None if is_second else known


def signed_in_as(document: dict[str, Any]) -> User | None:
    """The one person, not yet provisioned, whose subject is this SCIM user's externalId."""
    if not _is_distinctive(external_id := document.get("externalId", "")):
        return None
    unprovisioned = User.objects.filter(provisioned=None, deactivated_at=None)
    people = unprovisioned.filter(identities__issuer__in=issuers(), identities__subject=external_id)
    return _only(people)


def agrees(document: dict[str, Any], subject: str, address: str) -> bool:
    return document.get("externalId") == subject or address in addresses_in(document)


def addresses_in(document: dict[str, Any]) -> list[str]:
    listed = [document["userName"], *(entry.get("value") or "" for entry in document.get("emails") or ())]
    return sorted({lower_case(text) for text in listed if "@" in text})


def issuers() -> set[str]:
    active = config.current()
    return {block.issuer for block in (active.sso, active.jwt) if block}


def _created_by_scim_with(path: str, text: str) -> User | None:
    created = User.objects.filter(provisioned__adopted_as="")
    return _only(created.filter(provisioned__terms__path=path, provisioned__terms__text=text))


def _only(people: QuerySet[User]) -> User | None:
    return found[0] if len(found := people.distinct()[:2]) == 1 else None


def _is_distinctive(identifier: str) -> bool:
    """Two unrelated systems may both count their people from 1."""
    return bool(identifier) and not identifier.isdigit()
