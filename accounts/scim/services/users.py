"""A provisioned user, and the person whom it stands for."""

from typing import cast

from accounts import audit
from accounts.actor import Actor
from accounts.identity import reused_names
from accounts.models import RoleBinding, User
from accounts.scim.models import Kind, Resource
from accounts.scim.schemas import Document
from accounts.scim.services.base import changed_attributes, erase, store
from accounts.services import cascade, people
from accounts.services.base import conflict

# Leaves room for a suffix within the length of a name.
KEPT_OF_A_RETIRED_NAME = 90


def create_user(actor: Actor, user: Resource, document: Document) -> None:
    user.person = _person_for(actor, document["userName"])
    store(user, Kind.USER, {"active": True, **document}, "userName")
    audit.record(actor, "user.provisioned", user.person, after={"scim_id": user.scim_id})
    _follow_active(actor, user.person, user.document)


def update_user(actor: Actor, user: Resource, document: Document) -> None:
    if not (changed := changed_attributes(user.document, document)):
        return
    person = cast(User, user.person)
    user.roles_due |= "active" in changed
    store(user, Kind.USER, document, "userName")
    if "userName" in changed:
        _rename(actor, person, document["userName"])
    _follow_active(actor, person, document)
    audit.record(actor, "user.profile_changed", person, after={"attributes": changed})


def delete_user(actor: Actor, user: Resource) -> None:
    """The person stays, deactivated for good, and keeps the name until the provider uses it again.

    Were the name freed now, an access token that is still valid could make a new, active person of it.
    """
    person = cast(User, user.person)
    people.deactivate_user(actor, person)
    cascade.revoke_keys(actor, person.keys.all())
    cascade.remove_roles(actor, person.bindings.filter(source=RoleBinding.Source.SCIM))
    audit.record(actor, "user.deprovisioned", person, before={"scim_id": user.scim_id})
    reused_names.note_deletion(person, user.document)
    erase(user)


def _person_for(actor: Actor, name: str) -> User:
    """Whoever was given this name by hand or at a login, or else someone new. Never a deleted person."""
    User(name=name).clean_fields()
    holder = User.objects.named(name).first()
    if holder is None:
        return people.create_user(actor, name)
    if _is_provisioned(holder):
        raise conflict("userName", "Another user has this name.")
    if not _was_deleted(holder):
        return holder
    _retire_name(actor, holder)
    person = people.create_user(actor, name)
    if holder.disabled_at:
        # Otherwise deleting someone and pushing them again would undo an admin's decision.
        people.disable_user(actor, person)
    return person


def _rename(actor: Actor, person: User, name: str) -> None:
    """Two people are never merged, so a name that a hand-made user has is a conflict."""
    holder = User.objects.named(name).first()
    if holder and (_was_deleted(holder) or _is_disabled_double(holder)):
        _retire_name(actor, holder)
    if holder != person:
        reused_names.note_former_name(person.name)
    people.rename_user(actor, person, name)


def _follow_active(actor: Actor, person: User, document: Document) -> None:
    """Only an explicit `true` lets someone back in."""
    if document.get("active") is False and not person.deactivated_at:
        people.deactivate_user(actor, person)
    elif document.get("active") is True and person.deactivated_at:
        people.reactivate_user(actor, person)


def _is_provisioned(person: User) -> bool:
    return Resource.objects.filter(person=person).exists()


def _was_deleted(person: User) -> bool:
    """Only the provider deactivates, so nobody else is both deactivated and unknown to it."""
    return person.deactivated_at is not None and not _is_provisioned(person)


def _is_disabled_double(person: User) -> bool:
    """A login that outruns its rename makes a second person. An admin frees the name by disabling them."""
    return person.disabled_at is not None and person.identities.exists() and not _is_provisioned(person)


def _retire_name(actor: Actor, person: User) -> None:
    reused_names.note_former_name(person.name)
    people.rename_user(actor, person, f"{person.name[:KEPT_OF_A_RETIRED_NAME]}+deleted-{person.pk}")
