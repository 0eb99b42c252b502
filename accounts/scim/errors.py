"""Errors in the form of RFC 7644 §3.12."""

import logging
import traceback
from typing import Any

import orjson
from django.core.exceptions import PermissionDenied, RequestDataTooBig, SuspiciousOperation, ValidationError
from django.db import InterfaceError, OperationalError
from django.http import HttpResponse
from django_scim.constants import SCIM_CONTENT_TYPE, SchemaURI
from django_scim.exceptions import SCIMException

from accounts.identity.refusals import NeedsConfirmation

logger = logging.getLogger(__name__)

MAX_DETAIL_LENGTH = 500


def invalid(detail: str, scim_type: str = "invalidValue") -> SCIMException:
    return SCIMException(detail, status=400, scim_type=scim_type)


def too_large(detail: str) -> SCIMException:
    return SCIMException(detail, status=413)


def scim_response(document: dict[str, Any], status: int = 200) -> HttpResponse:
    return HttpResponse(orjson.dumps(document), content_type=SCIM_CONTENT_TYPE, status=status)


def error_response(status: int, detail: str, scim_type: str | None = None) -> HttpResponse:
    detail = detail[:MAX_DETAIL_LENGTH].encode(errors="replace").decode()
    error = {"schemas": [SchemaURI.ERROR], "status": str(status), "detail": detail}
    return scim_response({**error, "scimType": scim_type} if scim_type else error, status)


def response_to(error: Exception, request_id: str) -> HttpResponse:
    match error:
        case SCIMException():
            return error_response(error.status, error.detail, error.scim_type)
        case ValidationError():
            return _from_service(error)
        case PermissionDenied():
            return error_response(403, str(error))
        case NeedsConfirmation():
            return error_response(409, str(error), "uniqueness")
        case RequestDataTooBig():
            return error_response(413, "The body is too large.")
        case SuspiciousOperation():
            return error_response(400, "The request is malformed.", "invalidSyntax")
        case OperationalError() | InterfaceError():
            return error_response(503, "The database is unavailable. Try again.")
    # An exception's message may quote the body, so the log gets only its type and where it was raised.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("SCIM failed with %s\n%s", type(error).__name__, frames, extra={"request_id": request_id})
    return error_response(500, "The gateway failed. Give its operator the request ID.")


def _from_service(error: ValidationError) -> HttpResponse:
    field, (first, *_) = next(iter(error.update_error_dict({}).items()))
    status, scim_type = (409, "uniqueness") if first.code == "conflict" else (400, "invalidValue")
    return error_response(
        status, f"{'userName' if field == 'name' else field}: {first.messages[0]}", scim_type
    )
