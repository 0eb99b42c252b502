"""How bodies are read and listings written. The settings name these classes."""

import re
from typing import IO, Any

import orjson
from django.core.exceptions import ValidationError
from django.db import DataError
from rest_framework import exceptions, pagination, parsers
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.request import Request
from rest_framework.response import Response

from llmflow.core import config

MAX_BODY_BYTES = 64 * 1024
BAD_CURSOR = "Use the `next` of the page before."

_FIELD_BEFORE = re.compile(r'"(\w+)"\s*:\s*-?\Z')


class BodyTooLarge(exceptions.APIException):
    status_code = 413
    default_code = "request_too_large"
    default_detail = f"The body is limited to {MAX_BODY_BYTES} bytes."


class BoundedJSONParser(parsers.BaseParser):
    media_type = "application/json"

    def parse(self, stream: IO[Any], media_type: str | None = None, parser_context: Any = None) -> Any:
        return _parse(stream.read(MAX_BODY_BYTES + 1))


def body_of(request: Request) -> Any:
    """DRF takes a body without a Content-Length, as a chunked one is, for no body at all."""
    return request.data if request.stream else _parse(request._request.read(MAX_BODY_BYTES + 1) or b"{}")


def _parse(body: bytes) -> Any:
    if len(body) > MAX_BODY_BYTES:
        raise BodyTooLarge
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        # This is how NaN and Infinity end, which Python's own encoder writes without complaint.
        if field := _FIELD_BEFORE.search(error.doc[: error.pos][-100:]):
            raise exceptions.ValidationError(
                {field[1]: "Give valid JSON, and numbers that are finite."}
            ) from None
        raise exceptions.ParseError(f"The body is not valid JSON: {error}") from None


class AlwaysJSON(BaseContentNegotiation):
    """`curl -d` calls its body a form, and `?format=` belongs to the reports, so nothing is negotiated."""

    def select_parser(self, request: Any, parsers: Any) -> Any:
        return parsers[0]

    def select_renderer(self, request: Any, renderers: Any, format_suffix: str | None = None) -> Any:
        return renderers[0], renderers[0].media_type


class Listing(pagination.CursorPagination):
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
    # Behind a reverse proxy, the request's own scheme and host are not the client's.
    public_url = config.current().public_url
    return public_url + request.get_full_path() if public_url else request.build_absolute_uri()
