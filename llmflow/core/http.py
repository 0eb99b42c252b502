"""What Django views share: the request that they get, and errors in OpenAI's format."""

from django.http import HttpRequest, JsonResponse

from llmflow.core.addresses import IPAddress

WRONG_NETWORK = "Requests from your network are not allowed."

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class GatewayRequest(HttpRequest):
    """A request after `RequestOriginMiddleware` has added these attributes."""

    request_id: str
    client_address: IPAddress | None


def error_type(status: int) -> str:
    return _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")


def error_response(status: int, message: str, *, code: str, param: str | None = None) -> JsonResponse:
    error = {"message": message, "type": error_type(status), "param": param, "code": code}
    return JsonResponse({"error": error}, status=status)


def network_refusal() -> JsonResponse:
    return error_response(403, WRONG_NETWORK, code="network_not_allowed")
