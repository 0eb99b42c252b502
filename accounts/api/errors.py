"""Turns exceptions into error responses of the same shape as the inference API's."""

import logging
import math
from typing import Any

from django.core.exceptions import NON_FIELD_ERRORS, PermissionDenied, ValidationError
from django.db import InterfaceError, OperationalError
from django.http import Http404, HttpRequest, JsonResponse
from rest_framework import exceptions

from llmflow.core.config.secrets import SecretError
from llmflow.core.db import readers
from llmflow.core.db.faults import cause_of
from llmflow.core.http import error_response

logger = logging.getLogger(__name__)


def handle_exception(error: Exception, context: dict[str, Any]) -> JsonResponse | None:
    match error:
        case ValidationError():
            return _from_service(error)
        case exceptions.ValidationError():
            return _invalid(400, "invalid", *_first_problem(error.detail))
        case PermissionDenied():
            return error_response(403, str(error), code="permission_denied")
        case Http404():
            return error_response(404, str(error) or "Not found.", code="not_found")
        case exceptions.APIException():
            return _from_framework(error)
        case OperationalError() | InterfaceError():
            return database_unavailable(error)
        case SecretError():
            logger.error("%s", error)
            return error_response(
                503, "The gateway cannot read one of its secrets.", code="secret_unavailable"
            )
    return None


def database_unavailable(error: Exception) -> JsonResponse:
    readers.give_way()
    logger.error("cannot use the database: %s", cause_of(error))
    response = error_response(503, "The database is unavailable. Try again.", code="database_unavailable")
    response["Retry-After"] = 5
    return response


def not_found(request: HttpRequest, exception: Exception) -> JsonResponse:
    message = "There is no such route. For inference, a client's base URL is the gateway's address and /v1."
    return error_response(404, message, code="not_found")


def server_error(request: HttpRequest) -> JsonResponse:
    return error_response(500, "The gateway failed. Give its operator the request ID.", code="internal_error")


def _from_service(error: ValidationError) -> JsonResponse:
    field, (first, *_) = next(iter(error.update_error_dict({}).items()))
    status = {"conflict": 409, "permission_denied": 403}.get(first.code or "", 400)
    code = "invalid" if status == 400 else str(first.code)
    return _invalid(status, code, None if field == NON_FIELD_ERRORS else field, first.messages[0])


def _from_framework(error: exceptions.APIException) -> JsonResponse:
    response = error_response(error.status_code, str(error.detail), code=error.default_code)
    if error.status_code == 401:
        response["WWW-Authenticate"] = "Bearer"
    if wait := getattr(error, "wait", None):
        response["Retry-After"] = math.ceil(wait)
    return response


def _first_problem(detail: Any) -> tuple[str | None, str]:
    if isinstance(detail, dict):
        field, problems = next(iter(detail.items()))
        return None if field == "non_field_errors" else str(field), _first_problem(problems)[1]
    return _first_problem(detail[0]) if isinstance(detail, list) else (None, str(detail))


def _invalid(status: int, code: str, field: str | None, message: str) -> JsonResponse:
    return error_response(status, f"{field}: {message}" if field else message, code=code, param=field)
