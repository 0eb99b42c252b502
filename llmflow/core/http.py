"""What Django views share: the request that they get, and errors in OpenAI's format."""

from django.http import HttpRequest, JsonResponse

from llmflow.core.addresses import IPAddress, is_relayed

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


def came_by_https(request: HttpRequest) -> bool:
    """These headers need no trust, since a client that forges one misleads only itself."""
    stated = request.headers.get("origin", ""), request.headers.get("x-forwarded-proto", "")
    return request.is_secure() or any(text.startswith("https") for text in stated)


def own_origin(request: HttpRequest) -> str:
    """For links that are followed with a secret. A proxy that names no scheme is taken to end TLS."""
    is_stated = "origin" in request.headers or "x-forwarded-proto" in request.headers
    is_https = came_by_https(request) or (not is_stated and is_relayed(request.headers))
    return f"{'https' if is_https else 'http'}://{request.get_host()}"


def error_type(status: int) -> str:
    return _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")


def error_response(status: int, message: str, *, code: str, param: str | None = None) -> JsonResponse:
    error = {"message": message, "type": error_type(status), "param": param, "code": code}
    return JsonResponse({"error": error}, status=status)


def network_refusal() -> JsonResponse:
    return error_response(403, WRONG_NETWORK, code="network_not_allowed")
