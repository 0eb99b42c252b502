"""The origins at which browsers reach the gateway, and the cookies that it sets there."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from django.http import HttpRequest, HttpResponseBase

from llmflow.core import config
from llmflow.core.http import came_by_https

SESSION_COOKIE = "llmflow-session"
LOGIN_COOKIE = "llmflow-login"
# Browsers accept a cookie with this prefix only over TLS, and only from the host that it is for.
HOST_PREFIX = "__Host-"

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def origin_of(url: str) -> str:
    """The URL's origin, as a browser would write it in the Origin header."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.lower().removesuffix(_DEFAULT_PORTS[parts.scheme])}"


def is_own_origin(origin: str, host: str) -> bool:
    """If the configuration names no address, the request's Host header counts as the gateway's."""
    return origin in (_origins() or (f"http://{host}", f"https://{host}"))


def read_cookie(cookies: Mapping[str, str], name: str) -> str:
    return cookies.get(HOST_PREFIX + name) or ("" if _is_https() else cookies.get(name, ""))


def set_cookie(request: HttpRequest, response: HttpResponseBase, name: str, value: str, seconds: int) -> None:
    """Over plain HTTP the cookie is neither Secure nor prefixed, or Safari drops it, even on loopback."""
    secure = _is_https() or came_by_https(request) or HOST_PREFIX + name in request.COOKIES
    name = HOST_PREFIX + name if secure else name
    response.set_cookie(name, value, max_age=seconds, secure=secure, httponly=True, samesite="Lax")
    response["Cache-Control"] = "no-store"


def _origins() -> list[str]:
    active = config.current()
    urls = (active.public_url, *(sso.redirect_url for sso in active.sso_blocks.values()))
    return [origin_of(url) for url in urls if url]


def _is_https() -> bool:
    return any(origin.startswith("https:") for origin in _origins())
