"""What SCIM's renames and deletions mean for a subject that arrives after them."""

from django.utils import timezone

from accounts import credentials
from accounts.identity.models import FormerName, Identity
from accounts.models import User
from accounts.scim.models import Resource


def note_former_name(name: str) -> None:
    FormerName.objects.update_or_create(name=name.lower(), defaults={"given_up_at": timezone.now()})


def changed_hands_since(name: str, moment: float) -> bool:
    former = FormerName.objects.filter(name=name.lower()).first()
    # A token's times are whole seconds.
    return former is not None and moment < int(former.given_up_at.timestamp())


def note_deletion(user: Resource) -> None:
    Identity.objects.filter(user=user.person).update(deleted_as=_external_digest(user))


def has_returned(identity: Identity, name: str) -> bool:
    """Whether the provider has deleted this subject's person, and pushed the same externalId under `name`.

    Providers reuse those too, so it counts only along with a token that gives the subject that name today.
    """
    if not identity.deleted_as or identity.user.disabled_at:
        return False
    successor = Resource.objects.filter(person__in=User.objects.named(name)).first()
    return successor is not None and _external_digest(successor) == identity.deleted_as


def _external_digest(user: Resource) -> str:
    external_id = user.document.get("externalId")
    return credentials.digest(external_id) if external_id else ""
