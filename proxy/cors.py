"""Lets pages on the configured origins call the inference API, with a key and never with cookies."""

import re

from proxy.errors import ApiError
from proxy.exchange import Exchange

PREFLIGHT_SECONDS = 600
EXPOSED_HEADERS = b", ".join(
    [b"x-request-id", b"request-id", b"retry-after", b"x-should-retry", b"x-llmflow-overhead-ms"]
    + [
        b"x-ratelimit-%b-%b" % (figure, unit)
        for figure in (b"limit", b"remaining", b"reset")
        for unit in (b"requests", b"tokens")
    ]
)

_HEADER_NAMES = re.compile(r"[A-Za-z0-9_, -]{1,4096}")


def allow_origin(exchange: Exchange) -> bool:
    """Adds the headers that let the calling page read the response, if it may."""
    if not (origins := exchange.config.cors.origins):
        return False
    headers = exchange.response_headers
    headers[b"vary"] = b"origin"
    origin = exchange.header(b"origin")
    if not origin or not ("*" in origins or origin in map(str.lower, origins)):
        return False
    headers[b"access-control-allow-origin"] = b"*" if "*" in origins else origin.encode("latin-1")
    headers[b"access-control-expose-headers"] = EXPOSED_HEADERS
    return True


def is_preflight(exchange: Exchange) -> bool:
    return exchange.method == "OPTIONS" and bool(exchange.header(b"access-control-request-method"))


async def answer_preflight(exchange: Exchange) -> None:
    if not allow_origin(exchange):
        message = "Pages on this origin may not call the gateway. Its operator can list it in cors.origins."
        raise ApiError(403, "origin_not_allowed", message)
    headers = exchange.response_headers
    headers[b"access-control-allow-methods"] = b"GET, POST"
    headers[b"access-control-max-age"] = b"%d" % PREFLIGHT_SECONDS
    # Every SDK adds headers of its own. None reaches an engine, so all may be sent.
    if asked := _HEADER_NAMES.fullmatch(exchange.header(b"access-control-request-headers")):
        headers[b"access-control-allow-headers"] = asked[0].encode()
    await exchange.respond_empty()
