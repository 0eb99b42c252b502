"""Pages the admin API's listings with a cursor."""

from typing import Any

from django.core.exceptions import ValidationError
from django.db import DataError
from rest_framework import exceptions, pagination
from rest_framework.request import Request
from rest_framework.response import Response

from llmflow.core import config
from llmflow.core.http import own_origin

BAD_CURSOR = "Use the `next` of the page before."


class Pagination(pagination.CursorPagination):
    request: Request
    page_size = 200
    page_size_query_param = "limit"
    max_page_size = 1000

    def get_ordering(self, request: Any, queryset: Any, view: Any) -> tuple[str, ...]:
        return tuple(queryset.query.order_by) or ("pk",)

    def paginate_queryset(self, queryset: Any, request: Request, view: Any = None) -> list[Any] | None:
        try:
            return super().paginate_queryset(queryset, request, view)
        except (ValueError, OverflowError, ValidationError, DataError):
            raise exceptions.ValidationError({"cursor": BAD_CURSOR}) from None

    def get_paginated_response_schema(self, schema: Any) -> dict[str, Any]:
        return {
            "type": "object",
            "properties": {"data": schema, "next": {"type": "string", "nullable": True}},
        }

    def get_paginated_response(self, data: Any) -> Response:
        self.base_url = url_of(self.request)
        return Response({"data": data, "next": self.get_next_link()})


def url_of(request: Request) -> str:
    return (config.current().public_url or own_origin(request._request)) + request.get_full_path()
