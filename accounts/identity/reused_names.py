"""Remembers whom SCIM has renamed or deleted, so that a token is linked to the right person afterwards."""

from typing import Any

from django.utils import timezone

from accounts import credentials
from accounts.identity.models import FormerName, Identity
from accounts.models import Organisation, User
from accounts.models.user_names import MAX_LENGTH
from llmflow.core.spelling import are_alike, fold

# How much of a name `spare_name` keeps, so that its suffix still fits the column.
KEPT_NAME_LENGTH = 90


def spare_name(person: User, label: str = "") -> str:
    """What a person is called once their name goes to someone else."""
    return f"{person.name[:KEPT_NAME_LENGTH]}+{label}{person.pk}"


def note_former_name(name: str) -> None:
    FormerName.objects.update_or_create(
        name=fold(name)[:MAX_LENGTH], defaults={"given_up_at": timezone.now()}
    )


def was_given_up_since(name: str, moment: float) -> bool:
    former = FormerName.objects.filter(name=fold(name)[:MAX_LENGTH]).first()
    # Rounded down, since a token's times are whole seconds.
    return former is not None and moment < int(former.given_up_at.timestamp())


def note_deletion(person: User, scim_document: dict[str, Any]) -> None:
    Identity.objects.filter(user=person).update(deleted_as=_external_id_digest(scim_document))


def was_recreated(identity: Identity, org: Organisation | None, name: str) -> bool:
    """Whether SCIM deleted the identity's person, then created one called `name` with the same externalId.

    Providers reuse externalIds too, so `name` must come from a current token of the identity's subject.
    """
    if not identity.deleted_as or identity.user.disabled_at:
        return False
    pushed = User.objects.filter(provisioned__org=org, provisioned__folded_name=fold(name))
    scim_document = pushed.values_list("provisioned__document", flat=True).first()
    if not (scim_document and are_alike(scim_document["userName"], name)):
        return False
    return _external_id_digest(scim_document) == identity.deleted_as


def _external_id_digest(scim_document: dict[str, Any]) -> str:
    external_id = scim_document.get("externalId")
    return credentials.digest(external_id) if external_id else ""
