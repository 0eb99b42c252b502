"""Decides whether a subject or a SCIM user is a person whom the gateway knows already.

A name proves nothing by itself, since many providers let people choose theirs.
"""

from typing import Any

from django.db.models import Q, QuerySet
from django.utils import timezone

from accounts import provider_blocks
from accounts.identity import reach
from accounts.identity.subjects import ProviderSubject
from accounts.models import Organisation, User
from llmflow.core.spelling import are_alike, fold, lower_case


def may_open(user: User, subject: ProviderSubject) -> bool:
    """Whether a subject's first sign-in may be linked to this person without an admin."""
    identities = list(user.identities.all())
    if subject.address and any(identity.address == subject.address for identity in identities):
        return True
    # Whoever chose this name would share the account, and all that its real owner is given.
    if user.name_is_unproven and identities:
        return False
    # Outside its domains, a name that another organisation's provider holds may be two people's.
    home = user.home_org
    is_foreign = home and home != subject.org and not provider_blocks.owns_address(home, user.name)
    if subject.is_assigned(user.name) and not is_foreign:
        return True
    pushed = getattr(user, "provisioned", None)
    if pushed and not pushed.adopted_as and pushed.org != subject.org:
        # Another provider's IDs and names say nothing of this one's, so only an address can agree.
        is_believed = pushed.org is None or provider_blocks.owns_address(pushed.org, subject.address)
        return is_believed and subject.address in addresses_in(pushed.document)
    if pushed and not pushed.adopted_as:
        if agrees(pushed.document, subject.id, subject.address):
            return True
        is_contradicted = subject.address and addresses_in(pushed.document)
        is_in_use = any(identity.issuer in issuers(subject.org) for identity in identities)
        return are_alike(pushed.document["userName"], subject.name) and not (is_contradicted or is_in_use)
    # A sign-in may have chosen this name, and a push may have changed it since it took the person over.
    is_admins_choice = not identities and (not pushed or are_alike(pushed.adopted_as, user.name))
    return is_admins_choice and not is_foreign and subject.proves(user.name)


def may_adopt(org: Organisation | None, user: User, document: dict[str, Any]) -> bool:
    """Whether a SCIM user with this person's name may be taken for them without an admin."""
    if identities := list(user.identities.all()):
        # A subject at another organisation's provider is whatever that organisation wants it to be.
        is_any_believed = org is None and user.home_org_id is None
        return any(
            agrees(document, identity.subject, identity.address)
            if is_any_believed or identity.issuer in issuers(org)
            else identity.address in addresses_in(document)
            for identity in identities
        )
    if not reach.is_spelling_of(org, document["userName"], user.name):
        return False
    can_sign_in = user.tokens.live().exists() or user.sessions.filter(expires_at__gt=timezone.now()).exists()
    return not can_sign_in or ("@" in user.name and not user.name_is_unproven)


def likeliest_person(subject: ProviderSubject) -> User | None:
    """Who a new subject seems to be. Its ID comes first, since that is all that nobody can choose."""
    org = subject.org
    own = Q(provisioned__adopted_as="", provisioned__org=org)
    if _is_distinctive(subject.id) and (known := _only(org, _with_term(own, "externalid", subject.id))):
        return known
    named = User.objects.filter(own, provisioned__folded_name=fold(subject.name))
    if namesake := reach.namesake(org, subject.name) or _only(org, named):
        return namesake
    if not subject.address:
        return None
    owner = provider_blocks.owner_of_address(subject.address)
    believed = Q(provisioned__adopted_as="") & (Q(provisioned__org=None) | Q(provisioned__org=owner))
    known = _only(org, _with_term(believed, "emails.value", subject.address))
    # Someone may have a second account with the same address, though not as a way back in once disabled.
    is_second = known and not known.disabled and known.identities.filter(issuer=subject.issuer).exists()
    return None if is_second else known


def signed_in_as(org: Organisation | None, document: dict[str, Any]) -> User | None:
    """The one person, not yet provisioned, whose subject is this SCIM user's externalId."""
    if not _is_distinctive(external_id := document.get("externalId", "")):
        return None
    unprovisioned = User.objects.filter(provisioned=None, deactivated_at=None)
    people = unprovisioned.filter(identities__issuer__in=issuers(org), identities__subject=external_id)
    found = _only(org, people)
    return found if found and reach.may_take_over(org, found) else None


def agrees(document: dict[str, Any], subject: str, address: str) -> bool:
    return document.get("externalId") == subject or address in addresses_in(document)


def addresses_in(document: dict[str, Any]) -> list[str]:
    listed = [document["userName"], *(entry.get("value") or "" for entry in document.get("emails") or ())]
    return sorted({lower_case(text) for text in listed if "@" in text})


def issuers(org: Organisation | None) -> set[str]:
    return provider_blocks.issuers_of(provider_blocks.blocks_of(org))


def _with_term(pushed: Q, path: str, text: str) -> QuerySet[User]:
    return User.objects.filter(pushed, provisioned__terms__path=path, provisioned__terms__text=text)


def _only(org: Organisation | None, people: QuerySet[User]) -> User | None:
    found = people.distinct()[:2]
    return found[0] if len(found) == 1 and reach.may_find(org, found[0]) else None


def _is_distinctive(identifier: str) -> bool:
    """Two unrelated systems may both count their people from 1."""
    return bool(identifier) and not identifier.isdigit()
