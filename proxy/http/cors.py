"""Lets pages on the configured origins call the inference API, with a key and never with cookies."""

import re
from collections.abc import Sequence

from proxy.errors import ApiError
from proxy.http.request import AsgiRequest
from proxy.http.sink import HttpSink

PREFLIGHT_SECONDS = 600
ALLOW_ORIGIN = b"access-control-allow-origin"
EXPOSED_HEADERS = b", ".join(
    [b"x-request-id", b"request-id", b"retry-after", b"x-should-retry"]
    + [b"x-llmflow-overhead-ms", b"x-llmflow-queue-ms", b"x-llmflow-borrowed"]
    + [b"x-llmflow-fallback", b"deprecation", b"sunset"]
    + [
        b"x-ratelimit-%b-%b" % (figure, unit)
        for figure in (b"limit", b"remaining", b"reset")
        for unit in (b"requests", b"tokens")
    ]
)

_HEADER_NAMES = re.compile(r"[A-Za-z0-9_, -]{1,4096}")


def headers_for(origin: str, origins: Sequence[str]) -> dict[bytes, bytes]:
    """The headers that let a page on this origin read the response, if it may."""
    headers = {b"vary": b"origin"} if origins else {}
    if origin and ("*" in origins or origin in map(str.lower, origins)):
        headers[ALLOW_ORIGIN] = b"*" if "*" in origins else origin.encode("latin-1")
        headers[b"access-control-expose-headers"] = EXPOSED_HEADERS
    return headers


def is_preflight(request: AsgiRequest) -> bool:
    return request.method == "OPTIONS" and bool(request.header(b"access-control-request-method"))


async def answer_preflight(request: AsgiRequest, sink: HttpSink) -> None:
    if ALLOW_ORIGIN not in sink.headers:
        message = "Pages on this origin may not call the gateway. Its operator can list it in cors.origins."
        raise ApiError(403, "origin_not_allowed", message)
    headers = sink.headers
    headers[b"access-control-allow-methods"] = b"GET, POST, DELETE"
    headers[b"access-control-max-age"] = b"%d" % PREFLIGHT_SECONDS
    # Every SDK adds headers of its own. None reaches an engine, so all may be sent.
    if asked := _HEADER_NAMES.fullmatch(request.header(b"access-control-request-headers")):
        headers[b"access-control-allow-headers"] = asked[0].encode()
    await sink.respond(204, b"")
