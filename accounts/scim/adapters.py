"""django-scim2's adapters: they convert between SCIM's JSON and the stored users and groups."""

from functools import cached_property

from django_scim.adapters import SCIMMixin
from django_scim.constants import SchemaURI

from accounts.actor import Actor
from accounts.scim import documents, operations
from accounts.scim.access import ProviderRequest, base_url, provider_actor
from accounts.scim.models import Resource, ResourceKind
from accounts.scim.query import Query
from accounts.scim.schemas import CORE, ENTERPRISE, Document
from accounts.scim.services import groups, users


class ScimRequest(ProviderRequest):
    """A request to which `ErrorHandlingView` has added the parsed query parameters."""

    query: Query


class Adapter(SCIMMixin):
    kind: str
    # "groups" or "members". It comes from `Membership` rows, and so is read only when it is asked for.
    relation: str
    extensions: tuple[str, ...] = ()
    obj: Resource
    request: ScimRequest
    document: Document
    member_changes: list[groups.MemberChange]

    @classmethod
    def resource_type_dict(cls, request: ScimRequest) -> Document:
        location = f"{base_url(request)}/ResourceTypes/{cls.kind}"
        return {
            "schemas": [SchemaURI.RESOURCE_TYPE],
            "id": cls.kind,
            "name": cls.kind,
            "endpoint": f"/{cls.kind}s",
            "schema": CORE[cls.kind],
            "schemaExtensions": [{"schema": schema, "required": False} for schema in cls.extensions],
            "meta": {"resourceType": "ResourceType", "location": location},
        }

    @property
    def actor(self) -> Actor:
        return provider_actor(self.request.request_id)

    @cached_property
    def base_url(self) -> str:
        return base_url(self.request)

    @property
    def location(self) -> str:
        return self.location_of(self.kind, self.id)

    def location_of(self, kind: str, scim_id: str) -> str:
        return f"{self.base_url}/{kind}s/{scim_id}"

    def related(self) -> list[Document]:
        raise NotImplementedError

    def to_dict(self) -> Document:
        stored, query = self.obj, self.request.query
        related = self.related() if query.wants(self.relation) else []
        meta = {
            "resourceType": self.kind,
            "created": stored.created_at.isoformat(),
            "lastModified": stored.modified_at.isoformat(),
            "version": stored.etag,
            "location": self.location,
        }
        whole = {"schemas": [], "id": self.id, **stored.document, "meta": meta}
        shown = query.select_attributes(whole | {self.relation: related} if related else whole)
        return shown | {"schemas": [CORE[self.kind], *(name for name in self.extensions if name in shown)]}

    def validate_dict(self, body: Document) -> None:
        self.document = documents.validated(self.kind, body)

    def handle_operations(self, listed: object) -> None:
        on_attributes, self.member_changes = operations.split(self.kind, listed)
        self.document = documents.patched(self.kind, self.obj.document, on_attributes)
        self.save()


class UserAdapter(Adapter):
    kind = ResourceKind.USER.value
    relation = "groups"
    extensions = (ENTERPRISE,)

    def related(self) -> list[Document]:
        rows = self.obj.memberships.order_by("pk").values_list("group__scim_id", "group__document")
        return [
            {
                "value": scim_id,
                "$ref": self.location_of(ResourceKind.GROUP, scim_id),
                "display": document["displayName"],
                "type": "direct",
            }
            for scim_id, document in rows
        ]

    def from_dict(self, body: Document) -> None:
        if "active" in self.obj.document:
            self.document.setdefault("active", self.obj.document["active"])

    def save(self) -> None:
        users.check_may_change(self.obj)
        write = users.update_user if self.obj.pk else users.create_user
        write(self.actor, self.obj, self.document)

    def delete(self) -> None:
        users.check_may_change(self.obj)
        users.delete_user(self.actor, self.obj)


class GroupAdapter(Adapter):
    kind = ResourceKind.GROUP.value
    relation = "members"

    def related(self) -> list[Document]:
        members = self.obj.members.order_by("pk").values_list("member__scim_id", "member__kind")
        return [
            {"value": scim_id, "$ref": self.location_of(kind, scim_id), "type": kind}
            for scim_id, kind in members
        ]

    def from_dict(self, body: Document) -> None:
        ids = operations.member_ids(documents.lowered(body).get("members"))
        self.member_changes = [groups.MemberChange("replace", ids)]

    def save(self) -> None:
        groups.save_group(self.actor, self.obj, self.document, self.member_changes)

    def delete(self) -> None:
        groups.delete_group(self.actor, self.obj)


ADAPTERS: dict[str, type[Adapter]] = {ResourceKind.USER: UserAdapter, ResourceKind.GROUP: GroupAdapter}
