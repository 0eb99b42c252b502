"""Whose fault an engine's error is. Only the engine's own faults are worth another try."""

import enum
import re
from typing import Any

import orjson

from proxy.errors import ApiError, unavailable

MAX_MESSAGE_LENGTH = 2000
MAX_FIELD_LENGTH = 200
MAX_PROBLEMS = 10

# Mistakes of the caller that an engine may report with a 500.
_CONTEXT_OVERFLOW = re.compile(
    r"maximum context length|context.length|exceeds? the available context|longer than the maximum model"
    r"|larger than the max context",
    re.I,
)
_CALLER_MISTAKE = re.compile(
    r"json\.exception|_M_range_check|unsupported param|is too large to process|not supported|failed to parse"
    r"|jinja exception|invalid (?:role|content|tool|grammar|url|token|base64|input|type)|is required"
    r"|vector::|cannot create std::vector|failed to (?:load|download|decode) (?:image|audio)|out of vocab"
    r"|must (?:be|not|contain|have|alternate)\b|requires --\w+|does not (?:support|logits)",
    re.I,
)
_NO_SUCH_MODEL = re.compile(
    r"\bmodel\b.{0,300}\b(?:does not exist|not found)|unknown model|no such model", re.I
)
# Tells a 503 for a full queue from one for an engine that is not ready.
_FULL = re.compile(r"busy|backlog|overload|queue|too many|capacity|no slot|rate limit", re.I)
# For an error that has a type in place of a status.
_STATUSES = {
    "BadRequestError": 400, "invalid_request_error": 400, "exceed_context_size_error": 400,
    "authentication_error": 401, "permission_error": 403, "NotFoundError": 404, "not_found_error": 404,
    "request_too_large": 413, "UnprocessableEntityError": 422, "rate_limit_error": 429,
    "NotImplementedError": 501, "not_supported_error": 501, "unavailable_error": 503, "overloaded_error": 529,
}  # fmt: skip
# llama.cpp quotes the output after this. A failed request is not billed, so none of it may be passed on.
_UNREADABLE_OUTPUT = "Failed to parse input"


class Fault(enum.Enum):
    # The request cannot have reached the server.
    REFUSED_CONNECTION = enum.auto()
    SLOW_CONNECTION = enum.auto()
    # The connection broke once the request had been sent.
    CUT = enum.auto()
    TIMEOUT = enum.auto()
    BUSY = enum.auto()
    # Not ready, or refusing the gateway's key.
    UNAVAILABLE = enum.auto()
    WRONG_MODEL = enum.auto()
    BROKEN_ANSWER = enum.auto()
    # A 500, which may yet be down to the request.
    ERROR = enum.auto()

    @property
    def kind(self) -> str:
        """As the error's code names it."""
        if self in (Fault.REFUSED_CONNECTION, Fault.SLOW_CONNECTION, Fault.CUT):
            return "unreachable"
        return "unavailable" if self in (Fault.BUSY, Fault.WRONG_MODEL) else self.name.lower()


class UpstreamFailure(ApiError):
    """The engine failed, as far as can be told through no fault of the caller."""

    def __init__(self, fault: Fault, message: str, status: int = 502, *, pause: float | None = None) -> None:
        super().__init__(status, f"upstream_{fault.kind}", message, retry_after=5 if status == 503 else None)
        self.fault = fault
        # The seconds for which the server asked to be left alone.
        self.pause = pause


def crashes_engines() -> ApiError:
    """For a request whose connection broke twice. An SDK's own retries would carry it to more servers."""
    message = "The connection to the engine broke twice. This request may be the cause: check its grammar."
    return ApiError(502, "upstream_unreachable", message, should_retry=False)


def unreachable(fault: Fault) -> UpstreamFailure:
    return UpstreamFailure(fault, "The connection to the engine failed. Try again.")


def own_shortage() -> ApiError:
    return unavailable("gateway_overloaded", "The gateway has run out of connections.")


def wrong_model() -> UpstreamFailure:
    return UpstreamFailure(Fault.WRONG_MODEL, "This model's server does not serve it. Tell the operator.")


def not_checked() -> UpstreamFailure:
    """A probe that has not ended says nothing against the server."""
    return UpstreamFailure(Fault.BUSY, "This model's server could not be checked in time. Try again.", 503)


def timed_out(seconds: float) -> UpstreamFailure:
    return UpstreamFailure(Fault.TIMEOUT, f"The engine was silent for {seconds:g} s. Try again.", 504)


def broken_answer(message: str) -> UpstreamFailure:
    return UpstreamFailure(Fault.BROKEN_ANSWER, message)


def too_large(what: str, limit: int) -> ApiError:
    """No failure of the server's, and another try would only generate it all again."""
    message = f"{what} is larger than the gateway's limit of {limit} bytes. Ask for less."
    return ApiError(502, "response_too_large", message, should_retry=False)


def from_response(status: int, body: bytes, retry_after: float | None = None) -> ApiError:
    try:
        answer = orjson.loads(body)
    except orjson.JSONDecodeError:
        # A proxy's page of HTML would tell the client nothing that its status does not.
        text = body[:MAX_MESSAGE_LENGTH].decode(errors="replace")
        answer = None if text.lstrip().startswith("<") else text
    return from_answer(status, answer, retry_after)


def from_error_event(event: dict[str, Any]) -> ApiError:
    """For an error that came with status 200, in a stream or as a whole answer."""
    return from_answer(200, event)


def from_answer(status: int, answer: object, retry_after: float | None = None) -> ApiError:
    fields = _error_fields(answer)
    status = _stated_status(fields) if status == 200 else status
    message = _message_of(fields)[:MAX_MESSAGE_LENGTH].strip()
    if message.startswith(_UNREADABLE_OUTPUT):
        # No sign of an ill server, and another try would only generate it all again.
        message = "The engine could not parse the model's output. Change the prompt or the sampling."
        return ApiError(502, "upstream_broken_answer", message, should_retry=False)
    if status in (401, 403):
        return UpstreamFailure(Fault.UNAVAILABLE, "The engine refused the gateway's key. Tell the operator.")
    if status in (408, 429, 529) or (status == 503 and (retry_after is not None or _FULL.search(message))):
        return _not_now(Fault.BUSY, "is busy", message, retry_after)
    if status in (502, 503):
        return _not_now(Fault.UNAVAILABLE, "is not ready", message if status == 503 else "", None)
    if status == 504:
        return UpstreamFailure(Fault.TIMEOUT, "A proxy gave up waiting for the engine. Try again.", 504)
    if status in (400, 413, 422, 500) and _CONTEXT_OVERFLOW.search(message):
        return _refusal(400, "context_length_exceeded", message, fields)
    # llama.cpp's router says this with a 400, whose words could otherwise be the request's own.
    if fields.get("code") == "model_not_found" or (
        (status == 404 and _NO_SUCH_MODEL.search(message))
        or (status == 400 and _NO_SUCH_MODEL.match(message))
    ):
        return wrong_model()
    if status in (404, 405, 501):
        return _refusal(
            400, "unsupported_endpoint", f"This model does not serve this endpoint. {message}", fields
        )
    if 400 <= status < 500 or (status == 500 and _CALLER_MISTAKE.search(message)):
        return _refusal(400 if status == 500 else status, "invalid_request", message, fields)
    return UpstreamFailure(Fault.ERROR, f"The engine failed with status {status}. Try again.")


def _error_fields(answer: object) -> dict[str, Any]:
    """Engines put an error under "error", or at the top. FastAPI's own are under "detail"."""
    if not isinstance(answer, dict):
        return {"message": answer}
    error = answer.get("error") or answer.get("detail")
    return error if isinstance(error, dict) else answer | {"message": answer.get("message") or error}


def _stated_status(fields: dict[str, Any]) -> int:
    for name in ("code", "status", "status_code"):
        if re.fullmatch(r"[45][0-9][0-9]", stated := _text(fields.get(name))):
            return int(stated)
    return _STATUSES.get(_text(fields.get("type")), 500)


def _message_of(fields: dict[str, Any]) -> str:
    message = fields.get("message") or fields.get("msg") or fields.get("detail")
    if isinstance(message, dict):
        message = message.get("message") or message.get("detail")
    if not isinstance(message, list):
        return _text(message)
    # FastAPI's list of fields. Each also repeats its input, which can be the whole prompt.
    return "; ".join(
        ": ".join(filter(None, (_field_of(problem), _text(problem.get("msg")))))
        if isinstance(problem, dict)
        else _text(problem)
        for problem in message[:MAX_PROBLEMS]
    )


def _field_of(problem: object) -> str:
    path = problem.get("loc") if isinstance(problem, dict) else None
    if not isinstance(path, list):
        return ""
    return ".".join(map(_text, path[1:] if path[:1] == ["body"] else path))[:MAX_FIELD_LENGTH]


def _text(value: object) -> str:
    """An engine that quotes a request may cut a surrogate pair in two, which could not be sent on."""
    if not isinstance(value, str | int):
        return ""
    return str(value)[:MAX_MESSAGE_LENGTH].encode(errors="replace").decode()


def _not_now(fault: Fault, state: str, reason: str, pause: float | None) -> UpstreamFailure:
    message = f"The engine {state}. Try again shortly." + (f" It said: {reason}" if reason else "")
    failure = UpstreamFailure(fault, message, 503, pause=pause)
    failure.quotes_request = bool(reason)
    return failure


def _refusal(status: int, code: str, message: str, fields: dict[str, Any]) -> ApiError:
    param, problems = _text(fields.get("param"))[:MAX_FIELD_LENGTH] or None, fields.get("message")
    if isinstance(problems, list) and problems:
        param = _field_of(problems[0]) or param
    return ApiError(
        status, code, message.strip() or "The engine refused the request.", param=param, quotes_request=True
    )
