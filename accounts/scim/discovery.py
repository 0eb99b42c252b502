"""What the gateway tells a provider about itself (RFC 7644 §4)."""

from django.http import HttpRequest
from django_scim.constants import SchemaURI
from scim2_models import Context, Group

from accounts.scim.access import base_url
from accounts.scim.documents import MAX_BODY_BYTES
from accounts.scim.query import MAX_PAGE_SIZE
from accounts.scim.schemas import Document, EnterpriseUser, User


class ServiceProviderConfig:
    def __init__(self, request: HttpRequest) -> None:
        self.location = f"{base_url(request)}/ServiceProviderConfig"

    def to_dict(self) -> Document:
        bearer = {"type": "oauthbearertoken", "name": "Bearer token", "description": "From scim.token_file."}
        return {
            "schemas": [SchemaURI.SERVICE_PROVIDER_CONFIG],
            "patch": {"supported": True},
            "filter": {"supported": True, "maxResults": MAX_PAGE_SIZE},
            "etag": {"supported": True},
            "bulk": {"supported": False, "maxOperations": 0, "maxPayloadSize": MAX_BODY_BYTES},
            "changePassword": {"supported": False},
            "sort": {"supported": False},
            "authenticationSchemes": [bearer],
            "meta": {"resourceType": "ServiceProviderConfig", "location": self.location},
        }


def schemas() -> list[Document]:
    """The schemas, without the attributes that are accepted but not stored: password and members.display."""
    user, enterprise, group = (
        model.to_schema().model_dump(scim_ctx=Context.RESOURCE_QUERY_RESPONSE)
        for model in (User, EnterpriseUser, Group)
    )
    user["attributes"] = _without(user["attributes"], "password")
    for attribute in group["attributes"]:
        if attribute["name"] == "members":
            attribute["subAttributes"] = _without(attribute["subAttributes"], "display")
        else:
            attribute["uniqueness"] = "server"
    return [user, enterprise, group]


def _without(attributes: list[Document], name: str) -> list[Document]:
    return [attribute for attribute in attributes if attribute["name"] != name]
