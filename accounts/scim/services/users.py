"""Writes SCIM users, and keeps the person behind each in step."""

from typing import cast

from accounts import audit
from accounts.actor import Actor
from accounts.identity import proof, reused_names
from accounts.identity.models import LinkRequest
from accounts.identity.refusals import NeedsConfirmation
from accounts.models import RoleBinding, User
from accounts.scim.models import Resource, ResourceKind
from accounts.scim.schemas import Document
from accounts.scim.services.base import changed_attributes, delete_resource, save_resource
from accounts.services import cascade, people
from accounts.services.base import conflict
from llmflow.core.spelling import are_alike


def create_user(actor: Actor, user: Resource, document: Document) -> None:
    if known := _person_to_adopt(document):
        user.person, user.adopted_as = known, known.name
        known.link_requests.filter(source=LinkRequest.Source.SCIM).delete()
        if not are_alike(known.name, document["userName"]):
            _rename(actor, known, document["userName"])
        people.confirm_name(actor, known)
    else:
        user.person = _create_person(actor, document["userName"])
    save_resource(user, ResourceKind.USER, {"active": True, **document}, "userName")
    audit.record(actor, "user.provisioned", user.person, after={"scim_id": user.scim_id})
    _apply_active(actor, user.person, user.document)


def update_user(actor: Actor, user: Resource, document: Document) -> None:
    if not (changed := changed_attributes(user.document, document)):
        return
    person = cast(User, user.person)
    user.roles_due |= "active" in changed
    save_resource(user, ResourceKind.USER, document, "userName")
    if "userName" in changed:
        _rename(actor, person, document["userName"])
    _apply_active(actor, person, document)
    audit.record(actor, "user.profile_changed", person, after={"attributes": changed})


def delete_user(actor: Actor, user: Resource) -> None:
    """The person stays, deactivated for good, and keeps the name until the provider uses it again.

    If the name were freed now, an access token that is still valid could create a new, active person.
    """
    person = cast(User, user.person)
    people.deactivate_user(actor, person)
    cascade.revoke_keys(actor, person.keys.all())
    cascade.remove_roles(actor, person.bindings.filter(source=RoleBinding.Source.SCIM))
    audit.record(actor, "user.deprovisioned", person, before={"scim_id": user.scim_id})
    reused_names.note_deletion(person, user.document)
    delete_resource(user)


def _person_to_adopt(document: Document) -> User | None:
    """The person whom an admin or a sign-in has made for this user, if any. Never a deleted person."""
    User(name=(name := document["userName"])).clean_fields()
    namesake = User.objects.named(name).first()
    if namesake is None or _was_deleted(namesake):
        return None if namesake and namesake.disabled_at else proof.signed_in_as(document)
    if _is_provisioned(namesake):
        raise conflict("userName", "Another user has this name.")
    request = LinkRequest.of(namesake, name, "", document.get("externalId", ""), proof.addresses_in(document))
    confirmed = LinkRequest.objects.live().filter(pk=request.pk).exclude(confirmed_at=None)
    if proof.may_adopt(namesake, document) or confirmed.exists():
        return namesake
    raise NeedsConfirmation(
        "userName: Someone signs in under this name, and neither externalId nor an address shows that "
        f"this is them. Send it again once a gateway admin has decided the link request {request.pk}.",
        request,
    )


def _create_person(actor: Actor, name: str) -> User:
    """Only a deleted person can have the name at this point."""
    if (namesake := User.objects.named(name).first()) is None:
        return people.create_user(actor, name)
    _retire_name(actor, namesake)
    person = people.create_user(actor, name)
    if namesake.disabled_at:
        # Otherwise deleting someone and pushing them again would undo an admin's decision.
        people.disable_user(actor, person)
    return person


def _rename(actor: Actor, person: User, name: str) -> None:
    """People are never merged, so renaming to the name of another active person is a conflict."""
    namesake = User.objects.named(name).first()
    if namesake and (_was_deleted(namesake) or _is_disabled_duplicate(namesake)):
        _retire_name(actor, namesake)
    if namesake != person:
        reused_names.note_former_name(person.name)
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
