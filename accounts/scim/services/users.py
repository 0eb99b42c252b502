"""Writes SCIM users, and keeps the person behind each in step."""

from typing import cast

from django.core.exceptions import PermissionDenied

from accounts import audit, provider_blocks
from accounts.actor import Actor
from accounts.identity import proof, reach, reused_names
from accounts.identity.models import LinkRequest
from accounts.identity.refusals import NeedsConfirmation
from accounts.models import Address, Organisation, RoleBinding, User
from accounts.scim.models import Resource, ResourceKind
from accounts.scim.schemas import Document
from accounts.scim.services.base import changed_attributes, delete_resource, save_resource
from accounts.services import addresses, cascade, people
from accounts.services.base import conflict
from llmflow.core.spelling import are_alike, lower_case


def create_user(actor: Actor, user: Resource, document: Document) -> None:
    org = user.org
    if known := _person_to_adopt(org, document):
        user.person, user.adopted_as = known, known.name
        known.link_requests.filter(source=LinkRequest.Source.SCIM).delete()
        if not reach.is_spelling_of(org, document["userName"], known.name):
            _rename(actor, user, document["userName"])
        people.confirm_name(actor, known)
    else:
        user.person = _create_person(actor, user, document["userName"])
    reach.take_over(actor, org, user.person)
    save_resource(user, ResourceKind.USER, {"active": True, **document}, "userName")
    audit.record(actor, "user.provisioned", user.person, within=org, after={"scim_id": user.scim_id})
    _apply_active(actor, user.person, user.document)
    addresses.prove(actor, user.person, _address_in(org, document), org, Address.Source.SCIM)


def update_user(actor: Actor, user: Resource, document: Document) -> None:
    if not (changed := changed_attributes(user.document, document)):
        return
    person = cast(User, user.person)
    user.roles_due |= "active" in changed
    save_resource(user, ResourceKind.USER, document, "userName")
    if "userName" in changed:
        _rename(actor, user, document["userName"])
    _apply_active(actor, person, document)
    addresses.prove(actor, person, _address_in(user.org, document), user.org, Address.Source.SCIM)
    audit.record(actor, "user.profile_changed", person, within=user.org, after={"attributes": changed})


def delete_user(actor: Actor, user: Resource) -> None:
    """The person stays, deactivated for good, and keeps the name until the provider uses it again.

    If the name were freed now, an access token that is still valid could create a new, active person.
    """
    person = cast(User, user.person)
    people.deactivate_user(actor, person)
    addresses.prove(actor, person, "", user.org, Address.Source.SCIM)
    cascade.revoke_keys(actor, person.keys.all())
    cascade.remove_roles(actor, person.bindings.filter(source=RoleBinding.Source.SCIM))
    audit.record(actor, "user.deprovisioned", person, within=user.org, before={"scim_id": user.scim_id})
    reused_names.note_deletion(person, user.document)
    delete_resource(user)


def check_may_change(user: Resource) -> None:
    """Someone whom an organisation pushed may since have gained a role over others' people."""
    if user.person and not reach.controls(user.org, user.person):
        raise PermissionDenied("Only the gateway's own admins can change this person.")


def _address_in(org: Organisation | None, document: Document) -> str:
    """The primary address, or else the work one, or else any. An organisation's must be in its domains."""
    emails = sorted(
        document.get("emails") or (),
        key=lambda entry: (not entry.get("primary"), entry.get("type") != "work"),
    )
    listed = [*(entry.get("value") or "" for entry in emails), document["userName"]]
    believed = (text for text in listed if org is None or provider_blocks.owns_address(org, text))
    return lower_case(next((text for text in believed if "@" in text and "#EXT#" not in text), ""))


def _person_to_adopt(org: Organisation | None, document: Document) -> User | None:
    """The person whom an admin or a sign-in has made for this user, if any. Never a deleted person."""
    User(name=(name := document["userName"])).clean_fields()
    namesake = _namesake(org, name)
    if namesake is None or _was_deleted(namesake):
        return None if namesake and namesake.disabled_at else proof.signed_in_as(org, document)
    if org and not provider_blocks.blocks_of(None).scim:
        # The `scim` block has moved into the organisation's, and nothing else would ever replace these.
        for left_behind in Resource.objects.filter(person=namesake, org=None):
            delete_resource(left_behind)
    if _is_provisioned(namesake):
        raise conflict("userName", "Another user has this name.")
    external_id = document.get("externalId", "")
    request = LinkRequest.of(org, namesake, name, "", external_id, proof.addresses_in(document))
    confirmed = LinkRequest.objects.live().filter(pk=request.pk).exclude(confirmed_at=None)
    may_take_over = reach.may_take_over(org, namesake)
    if confirmed.exists() or (may_take_over and proof.may_adopt(org, namesake, document)):
        return namesake
    cause = (
        "Someone signs in under this name, and neither externalId nor an address shows that this is them."
        if may_take_over
        else f"Someone has this address already, and is not known to belong to {org}."
    )
    raise NeedsConfirmation(
        f"userName: {cause} Send it again once a gateway admin has decided the link request {request.pk}.",
        request,
    )


def _namesake(org: Organisation | None, name: str) -> User | None:
    """Someone out of service whom the provider may not take over is not its to rename, so does not count."""
    found = reach.namesake(org, name)
    return None if found and found.disabled and not reach.may_take_over(org, found) else found


def _create_person(actor: Actor, user: Resource, name: str) -> User:
    """Only a deleted person can have the name at this point."""
    if namesake := _namesake(user.org, name):
        _retire_name(actor, namesake)
    person = people.create_user(actor, reach.free_name(user.org, name, user.scim_id))
    if namesake and namesake.disabled_at:
        # Otherwise deleting someone and pushing them again would undo an admin's decision.
        people.disable_user(actor, person)
    return person


def _rename(actor: Actor, user: Resource, name: str) -> None:
    """People are never merged, so renaming to the name of another active person is a conflict."""
    User(name=name).clean_fields()
    person, namesake = cast(User, user.person), _namesake(user.org, name)
    if namesake and (_was_deleted(namesake) or _is_disabled_duplicate(namesake)):
        _retire_name(actor, namesake)
    elif user.org and namesake not in (None, person):
        raise conflict("userName", "Another user has this name.")
    if namesake != person:
        reused_names.note_former_name(person.name)
    if not are_alike(name, person.name):
        name = reach.free_name(user.org, name, user.scim_id, holder=person)
    people.rename_user(actor, person, name)


def _apply_active(actor: Actor, person: User, document: Document) -> None:
    """Deactivates or reactivates the person to match `active`. If that is absent, nothing changes."""
    if document.get("active") is False and not person.deactivated_at:
        people.deactivate_user(actor, person)
    elif document.get("active") is True and person.deactivated_at:
        people.reactivate_user(actor, person)


def _is_provisioned(person: User) -> bool:
    return Resource.objects.filter(person=person).exists()


def _was_deleted(person: User) -> bool:
    """Only SCIM deactivates people, so one who is deactivated and has no SCIM user was deleted by it."""
    return person.deactivated_at is not None and not _is_provisioned(person)


def _is_disabled_duplicate(person: User) -> bool:
    """Signing in under a new name before SCIM sends it creates a duplicate. Disabling that frees the name."""
    return person.disabled_at is not None and person.identities.exists() and not _is_provisioned(person)


def _retire_name(actor: Actor, person: User) -> None:
    reused_names.note_former_name(person.name)
    people.rename_user(actor, person, reused_names.spare_name(person, "deleted-"))
