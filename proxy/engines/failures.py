"""Whose fault an engine's error is. Only the engine's own faults are worth another try."""

import enum
import re
from typing import Any

import orjson

from proxy.errors import ApiError

MAX_MESSAGE_LENGTH = 2000

# Mistakes of the caller that an engine may report with a 500.
_CONTEXT_OVERFLOW = re.compile(r"maximum context length|context.length|exceeds? the available context", re.I)
_CALLER_MISTAKE = re.compile(
    r"json\.exception|_M_range_check|unsupported param|is too large to process|not supported|failed to parse"
    r"|jinja exception|invalid (?:role|content|tool|grammar|url)|is required",
    re.I,
)
# llama.cpp quotes the output after this. A failed request is not billed, so none of it may be passed on.
_UNREADABLE_OUTPUT = "Failed to parse input"


class Fault(enum.Enum):
    UNREACHABLE = "unreachable"
    TIMEOUT = "timeout"
    # Not ready, overloaded, or refusing the gateway's key.
    UNAVAILABLE = "unavailable"
    BROKEN_ANSWER = "broken_answer"
    # A 500, which may yet be down to the request.
    ERROR = "error"


class UpstreamFailure(ApiError):
    """The engine failed, as far as can be told through no fault of the caller."""

    def __init__(self, fault: Fault, message: str, status: int = 502, *, conclusive: bool = False) -> None:
        super().__init__(status, f"upstream_{fault.value}", message, retry_after=5 if status == 503 else None)
        self.fault = fault
        # Whether it says something of the server that nothing in the request could have caused.
        self.conclusive = conclusive or fault is Fault.UNAVAILABLE

    @property
    def may_be_crash(self) -> bool:
        """Whether the connection broke once the request had been sent."""
        return self.fault is Fault.UNREACHABLE and not self.conclusive


def crashes_engines() -> ApiError:
    """For a request whose connection broke twice. An SDK's own retries would carry it to more servers."""
    message = "The connection to the engine broke twice. This request may be the cause: check its grammar."
    return ApiError(502, "upstream_unreachable", message, should_retry=False)


def unreachable(*, connected: bool) -> UpstreamFailure:
    message = "The connection to the engine failed. Try again."
    return UpstreamFailure(Fault.UNREACHABLE, message, conclusive=not connected)


def timed_out(seconds: float) -> UpstreamFailure:
    return UpstreamFailure(Fault.TIMEOUT, f"The engine was silent for {seconds:g} s. Try again.", 504)


def broken_answer(message: str) -> UpstreamFailure:
    return UpstreamFailure(Fault.BROKEN_ANSWER, message)


def from_response(status: int, body: bytes) -> ApiError:
    try:
        answer = orjson.loads(body)
    except orjson.JSONDecodeError:
        answer = None
    return _classify(status, _error_fields(answer))


def from_error_event(event: dict[str, Any]) -> ApiError:
    fields = _error_fields(event)
    return _classify(fields["code"] if isinstance(fields.get("code"), int) else 500, fields)


def _error_fields(answer: object) -> dict[str, Any]:
    error = answer.get("error", answer) if isinstance(answer, dict) else None
    return error if isinstance(error, dict) else {"message": error}


def _classify(status: int, fields: dict[str, Any]) -> ApiError:
    message = str(fields.get("message") or "")[:MAX_MESSAGE_LENGTH]
    if message.startswith(_UNREADABLE_OUTPUT):
        # No sign of an ill server, and another try would only generate it all again.
        message = "The engine could not parse the model's output. Change the prompt or the sampling."
        return ApiError(502, "upstream_broken_answer", message, should_retry=False)
    if status in (401, 403):
        return UpstreamFailure(Fault.UNAVAILABLE, "The engine refused the gateway's key. Tell the operator.")
    if status in (408, 429, 502, 503, 504):
        return UpstreamFailure(Fault.UNAVAILABLE, "The engine is busy or not ready. Try again shortly.", 503)
    if status in (400, 500) and _CONTEXT_OVERFLOW.search(message):
        return _refusal(400, "context_length_exceeded", message, fields)
    if status in (404, 405, 501):
        return _refusal(
            400, "unsupported_endpoint", f"This model does not serve this endpoint. {message}", fields
        )
    if 400 <= status < 500 or (status == 500 and _CALLER_MISTAKE.search(message)):
        return _refusal(400 if status == 500 else status, "invalid_request", message, fields)
    return UpstreamFailure(Fault.ERROR, f"The engine failed with status {status}. Try again.")


def _refusal(status: int, code: str, message: str, fields: dict[str, Any]) -> ApiError:
    param = fields["param"] if isinstance(fields.get("param"), str) else None
    return ApiError(
        status, code, message.strip() or "The engine refused the request.", param=param, quotes_request=True
    )
