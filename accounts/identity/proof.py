"""Decides whether a subject or a SCIM user is a person whom the gateway knows already.

A name proves nothing by itself, since many providers let people choose theirs.
"""

from typing import Any

from django.utils import timezone

from accounts.identity.subjects import ProviderSubject
from accounts.models import User
from llmflow.core import config


def may_open(user: User, subject: ProviderSubject) -> bool:
    """Whether a subject's first sign-in may be linked to this person without an admin."""
    if subject.name_is_assigned and subject.name.lower() == user.name.lower():
        return True
    identities = list(user.identities.all())
    if subject.address and any(identity.address == subject.address for identity in identities):
        return True
    pushed = getattr(user, "provisioned", None)
    if pushed and not pushed.adopted_as:
        if agrees(pushed.document, subject.id, subject.address):
            return True
        is_contradicted = subject.address and addresses_in(pushed.document)
        is_in_use = any(identity.issuer in issuers() for identity in identities)
        return pushed.folded_name == subject.name.lower() and not (is_contradicted or is_in_use)
    # A sign-in may have chosen this name, and a push may have changed it since it took the person over.
    is_admins_choice = not identities and (not pushed or pushed.adopted_as.lower() == user.name.lower())
    return is_admins_choice and subject.address == user.name.lower()


def may_adopt(user: User, document: dict[str, Any]) -> bool:
    """Whether a SCIM user with this person's name may be taken for them without an admin."""
    if identities := list(user.identities.all()):
        return any(agrees(document, identity.subject, identity.address) for identity in identities)
    can_sign_in = user.tokens.live().exists() or user.sessions.filter(expires_at__gt=timezone.now()).exists()
    return not can_sign_in or "@" in user.name


def provisioned_as(subject: ProviderSubject) -> User | None:
    """The one person whom SCIM created for this subject, whatever they are called here."""
    created = User.objects.filter(provisioned__adopted_as="")
    if named := created.filter(provisioned__folded_name=subject.name.lower()).first():
        return named
    external_id = subject.id if _is_distinctive(subject.id) else ""
    for path, text in (("externalid", external_id), ("emails.value", subject.address)):
        found = created.filter(provisioned__terms__path=path, provisioned__terms__text=text).distinct()
        if text and len(people := found[:2]) == 1:
            return people[0]
    return None


def signed_in_as(document: dict[str, Any]) -> User | None:
    """The one person, not yet provisioned, whose subject is this SCIM user's externalId."""
    if not _is_distinctive(external_id := document.get("externalId", "")):
        return None
    unprovisioned = User.objects.filter(provisioned=None, deactivated_at=None)
    people = unprovisioned.filter(identities__issuer__in=issuers(), identities__subject=external_id)
    return found[0] if len(found := people.distinct()[:2]) == 1 else None


def agrees(document: dict[str, Any], subject: str, address: str) -> bool:
    return document.get("externalId") == subject or address in addresses_in(document)


def addresses_in(document: dict[str, Any]) -> list[str]:
    listed = [document["userName"], *(entry.get("value") or "" for entry in document.get("emails") or ())]
    return sorted({text.lower() for text in listed if "@" in text and text.isascii()})


def issuers() -> set[str]:
    active = config.current()
    return {block.issuer for block in (active.sso, active.jwt) if block}


def _is_distinctive(identifier: str) -> bool:
    """Two unrelated systems may both count their people from 1."""
    return bool(identifier) and not identifier.isdigit()
