"""Saving and deleting a resource, which is the same for users and groups."""

from django.core.exceptions import ValidationError

from accounts.scim import search_terms
from accounts.scim.models import Resource, ResourceKind, without_case
from accounts.scim.schemas import Document
from accounts.services.base import conflict
from llmflow.core.spelling import fold

MAX_NAME_LENGTH = 256


def save_resource(resource: Resource, kind: str, document: Document, name_attribute: str) -> None:
    name = (fold if kind == ResourceKind.USER else without_case)(document.get(name_attribute, ""))
    if not name.strip() or len(name) > MAX_NAME_LENGTH:
        raise ValidationError({name_attribute: f"Use 1 to {MAX_NAME_LENGTH} characters."})
    namesakes = Resource.objects.filter(org=resource.org_id, kind=kind, folded_name=name)
    if name != resource.folded_name and namesakes.exists():
        raise conflict(name_attribute, f"Another {kind.lower()} has this name.")
    resource.kind, resource.folded_name, resource.document = kind, name, document
    resource.version += 1
    resource.save()
    search_terms.index(resource)


def delete_resource(resource: Resource) -> None:
    Resource.objects.filter(pk__in=resource.memberships.values("group")).touch()
    resource.delete()


def changed_attributes(before: Document, after: Document) -> list[str]:
    """The names of the attributes that differ. Their values are personal, so stay out of the audit log."""
    return sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
