"""django-scim2's views, with transactions, versions, paging, attribute selection and errors added."""

from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase, HttpResponseNotModified
from django.views import View
from django_scim import views as stock
from django_scim.constants import SchemaURI
from django_scim.exceptions import NotFoundError, SCIMException

from accounts.identity import link_requests
from accounts.scim import documents, filters, reconcile
from accounts.scim.access import base_url, provider_actor
from accounts.scim.adapters import ADAPTERS, ScimRequest
from accounts.scim.errors import error_response, response_to, scim_response
from accounts.scim.models import Resource, ResourceKind
from accounts.scim.query import Query
from accounts.scim.schemas import Document
from accounts.services.base import locked_transaction
from llmflow.core import config

# A page of groups ends early once it lists this many members.
MAX_MEMBERS_PER_PAGE = 50_000


class ErrorHandlingView(View):
    """Parses the query and turns exceptions into responses, since django-scim2 would log their messages.

    It comes after `SCIMView` among a view's bases, so that it runs after the token check.
    """

    def dispatch(self, request: Any, *args: Any, **kwargs: Any) -> HttpResponseBase:
        try:
            request.query = Query.read(request.GET.dict())
            return self.handle(request, **kwargs)
        except Exception as error:
            return response_to(error, request.request_id)

    def handle(self, request: ScimRequest, **kwargs: Any) -> HttpResponseBase:
        return super().dispatch(request, **kwargs)

    def http_method_not_allowed(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        response = error_response(405, "This route does not take that method.")
        response["Allow"] = ", ".join(method.upper() for method in self.http_method_names)
        return response


class ScimView(stock.SCIMView, ErrorHandlingView):
    def load_body(self, body: bytes) -> Document:
        return documents.load(body)


class ResourceView(ScimView):
    # The user or group that the request is about, once it is known.
    resource: Resource | None = None
    request: ScimRequest

    def handle(self, request: ScimRequest, **kwargs: Any) -> HttpResponseBase:
        if request.method == "GET":
            response = super().handle(request, **kwargs)
        else:
            response = self._write(request, **kwargs)
        if self.resource and request.method != "DELETE":
            response["ETag"] = self.resource.etag
        return response

    def _write(self, request: ScimRequest, **kwargs: Any) -> HttpResponseBase:
        """Changes to roles commit with the write, unless it affects more than one batch of people."""
        actor = provider_actor(request.request_id)
        with link_requests.recording(), locked_transaction():
            response = super().handle(request, **kwargs)
            unfinished = reconcile.adjust_batch(actor, config.current())
        if unfinished:
            reconcile.catch_up(actor, config.current())
        return response

    def get_object(self) -> Resource:
        own = self.model_cls.objects.filter(org=self.request.org)
        if not (resource := own.filter(scim_id=self.kwargs["uuid"]).first()):
            raise NotFoundError(self.kwargs["uuid"])
        self.resource = resource
        if (expected := self.request.headers.get("if-match")) and not _matches_etag(resource, expected):
            raise SCIMException("The resource has changed since that version.", status=412)
        return resource

    def get_single(self, request: ScimRequest) -> HttpResponseBase:
        known = request.headers.get("if-none-match")
        if known and _matches_etag(self.get_object(), known):
            return HttpResponseNotModified()
        return super().get_single(request)

    def get_many(self, request: ScimRequest) -> HttpResponse:
        return _page(request, type(self).parser_getter().search(request.query.filter, request))

    def post(self, request: ScimRequest) -> HttpResponse:
        self.resource = self.model_cls(org=request.org)
        adapter, body = self.scim_adapter(self.resource, request), self.load_body(request.body)
        adapter.validate_dict(body)
        adapter.from_dict(body)
        adapter.save()
        response = scim_response(adapter.to_dict(), 201)
        response["Location"] = adapter.location
        return response

    def patch(self, request: ScimRequest, uuid: str) -> HttpResponse:
        adapter = self.scim_adapter(self.get_object(), request)
        adapter.handle_operations(documents.lowered(self.load_body(request.body)).get("operations"))
        # Returning the group would mean reading every member, so it is left out unless asked for.
        if adapter.kind == ResourceKind.GROUP and not request.query.selects:
            return HttpResponse(status=204)
        return scim_response(adapter.to_dict())


class Users(ResourceView, stock.UsersView):
    pass


class Groups(ResourceView, stock.GroupsView):
    pass


class SearchView(ScimView):
    http_method_names = ["post"]
    parser = filters.Search

    def get(self, request: ScimRequest) -> HttpResponse:
        return _page(request, self.parser.search(request.query.filter))

    def post(self, request: ScimRequest) -> HttpResponse:
        request.query = Query.read(request.GET.dict() | self.load_body(request.body))
        return self.get(request)


class ServiceProviderConfig(ScimView, stock.ServiceProviderConfigView):
    pass


class ResourceTypes(ScimView, stock.ResourceTypesView):
    def get(self, request: ScimRequest, uuid: str | None = None) -> HttpResponse:
        return _one_or_all(request, self.type_dict_by_type_id(request), uuid)


class Schemas(ScimView, stock.SchemasView):
    def get(self, request: ScimRequest, uuid: str | None = None) -> HttpResponse:
        located = {
            uri: schema
            | {"meta": {"resourceType": "Schema", "location": f"{base_url(request)}/Schemas/{uri}"}}
            for uri, schema in self.schemas_by_uri.items()
        }
        return _one_or_all(request, located, uuid)


class NoRoute(ScimView):
    status = 404
    detail = ""

    def handle(self, request: ScimRequest, **kwargs: Any) -> HttpResponse:
        return error_response(self.status, self.detail)


def _matches_etag(resource: Resource, header: str) -> bool:
    """Whether the header lists the resource's ETag. Unlike Django, SCIM accepts weak tags in If-Match."""
    tags = {tag.strip().removeprefix("W/") for tag in header.split(",")}
    return bool(tags & {"*", resource.etag.removeprefix("W/")})


def _page(request: ScimRequest, found: QuerySet[Resource]) -> HttpResponse:
    start, count = request.query.start, request.query.count
    found, page, members = found.filter(org=request.org), [], 0
    for resource in found.order_by("pk")[start - 1 : start - 1 + count]:
        page.append(ADAPTERS[resource.kind](resource, request).to_dict())
        if (members := members + len(page[-1].get("members", ()))) >= MAX_MEMBERS_PER_PAGE:
            break
    return _listing(page, found.count(), start)


def _one_or_all(request: ScimRequest, described: dict[str, Document], name: str | None) -> HttpResponse:
    if request.query.filter:
        raise SCIMException("This listing takes no filter.", status=403)
    if name is None:
        return _listing(list(described.values()), len(described))
    if name not in described:
        raise NotFoundError(name)
    return scim_response(described[name])


def _listing(page: list[Document], total: int, start: int = 1) -> HttpResponse:
    counts = {"totalResults": total, "startIndex": start, "itemsPerPage": len(page)}
    return scim_response({"schemas": [SchemaURI.LIST_RESPONSE], **counts, "Resources": page})
