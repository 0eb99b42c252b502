"""What a client is told when its request ends badly."""

import math
from typing import TYPE_CHECKING

from llmflow.core.http import WRONG_NETWORK, error_type

if TYPE_CHECKING:
    from accounts.callers import Caller


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_after: float | None = None,
        should_retry: bool | None = None,
        type: str | None = None,
        quotes_request: bool = False,
    ) -> None:
        super().__init__(code)
        self.status, self.code, self.message, self.param = status, code, message, param
        self.retry_after, self.should_retry = retry_after, should_retry
        self.type = type or error_type(status)
        # A message that may repeat part of the request goes to the client, and into no log or record.
        self.quotes_request = quotes_request

    def headers(self) -> dict[bytes, bytes]:
        headers = {}
        if self.retry_after is not None:
            headers[b"retry-after"] = b"%d" % max(1, math.ceil(self.retry_after))
        if self.should_retry is not None:
            headers[b"x-should-retry"] = b"true" if self.should_retry else b"false"
        if self.status == 401:
            headers[b"www-authenticate"] = b"Bearer"
        return headers


class AccessEnded(ApiError):
    """The caller lost a right, or someone cancelled the open request. What it has used by then is billed."""


class KeyRefused(ApiError):
    """The refusal of a key that the gateway knows. It leaves a record, by which the key's people learn why.

    The record can say more than the client is told.
    """

    def __init__(self, told: ApiError, caller: "Caller", code: str = "", reason: str = "") -> None:
        super().__init__(told.status, told.code, told.message, retry_after=told.retry_after)
        self.caller, self.recorded_code, self.reason = caller, code or told.code, reason or told.message


class ClientGone(Exception):
    """The client closed its connection, so there is nobody to tell."""


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, "invalid_request", message, param=param)


def body_too_large(limit: int) -> ApiError:
    return ApiError(
        413, "request_too_large", f"The request body is limited to {limit} bytes. Send less at once."
    )


def unknown_endpoint(advice: str) -> ApiError:
    return ApiError(404, "unknown_endpoint", f"There is no such endpoint. {advice}")


def unavailable(code: str, reason: str) -> ApiError:
    return ApiError(503, code, f"{reason} Try again shortly.", retry_after=5)


def internal_error() -> ApiError:
    return ApiError(500, "internal_error", "The gateway failed. Give its operator the request ID.")


def cannot_check_key() -> ApiError:
    return unavailable("database_unavailable", "The gateway cannot check this key.")


def key_suspended(why: str) -> ApiError:
    return ApiError(403, "key_suspended", f"This key is suspended. {why}")


def request_cancelled() -> ApiError:
    """Some clients send a request again after any status but this one, whatever the headers say."""
    message = "This request was cancelled by its owner or an admin. Ask them before you send it again."
    return AccessEnded(400, "request_cancelled", message, should_retry=False)


def person_barred() -> ApiError:
    return ApiError(403, "user_disabled", "The person whom the front end named is disabled or offboarded.")


def network_not_allowed() -> ApiError:
    return ApiError(403, "network_not_allowed", WRONG_NETWORK)


def no_websocket() -> ApiError:
    """With this status a client falls back to HTTP at once. After any other it tries again."""
    return ApiError(426, "websocket_not_supported", "The inference API has no WebSockets. Use POST.")


def redis_unavailable() -> ApiError:
    return unavailable("redis_unavailable", "The gateway cannot reach the limits that its replicas share.")


def shutting_down() -> ApiError:
    return unavailable("shutting_down", "The gateway is shutting down.")
