"""What writing a user and writing a group share."""

from django.core.exceptions import ValidationError

from accounts.scim import search_terms
from accounts.scim.models import Resource, fold
from accounts.scim.schemas import Document
from accounts.services.base import conflict

MAX_NAME_LENGTH = 256


def store(resource: Resource, kind: str, document: Document, name_attribute: str) -> None:
    name = fold(document.get(name_attribute, ""))
    if not name.strip() or len(name) > MAX_NAME_LENGTH:
        raise ValidationError({name_attribute: f"Use 1 to {MAX_NAME_LENGTH} characters."})
    if name != resource.folded_name and Resource.objects.filter(kind=kind, folded_name=name).exists():
        raise conflict(name_attribute, f"Another {kind.lower()} has this name.")
    resource.kind, resource.folded_name, resource.document = kind, name, document
    resource.version += 1
    resource.save()
    search_terms.index(resource)


def erase(resource: Resource) -> None:
    Resource.objects.filter(pk__in=resource.memberships.values("group")).touch()
    resource.delete()


def changed_attributes(before: Document, after: Document) -> list[str]:
    """The audit log is kept for good, so it gets their names and not what they said about someone."""
    return sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
