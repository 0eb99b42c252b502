"""Reads the admin API's request bodies as JSON, up to a size limit."""

import re
from typing import IO, Any

import orjson
from rest_framework import exceptions, parsers
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.request import Request

MAX_BODY_BYTES = 64 * 1024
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
        # Name the field: the usual cause is NaN or Infinity, which Python's own encoder writes.
        if field := _FIELD_BEFORE.search(error.doc[: error.pos][-100:]):
            problem = "Give valid JSON, and numbers that are finite."
            raise exceptions.ValidationError({field[1]: problem}) from None
        raise exceptions.ParseError(f"The body is not valid JSON: {error}") from None


class AlwaysJSON(BaseContentNegotiation):
    """Ignores Content-Type, which `curl -d` sets to a form, and `?format=`, which is for the reports."""

    def select_parser(self, request: Any, parsers: Any) -> Any:
        return parsers[0]

    def select_renderer(self, request: Any, renderers: Any, format_suffix: str | None = None) -> Any:
        return renderers[0], renderers[0].media_type
