"""Fetches an OpenID provider's discovery document and signing keys, and caches them through outages."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from accounts.identity.verification import SigningKey, signing_keys
from llmflow.core.config import values
from llmflow.core.outbound import Misconfigured, NoAnswer, fetch
from llmflow.core.stepping_aside import step_aside

logger = logging.getLogger(__name__)

DISCOVERY_RETRY_SECONDS = 5
# How often the document and keys are fetched again, and so how long a withdrawn key is still trusted.
FRESH_SECONDS = 15 * 60
# How long cached keys are trusted while the provider cannot be reached.
MAX_KEY_AGE_SECONDS = 24 * 3600
# The most sign-ins that may wait for one provider at once. Each keeps a thread.
MAX_WAITING = 32
# OAuth's error codes for a provider that is in trouble itself.
OUTAGE_CODES = ("server_error", "temporarily_unavailable")


class ProviderError(Exception):
    """The provider's answer may contain a token, so the message quotes only its error code."""

    def __init__(self, message: str, code: object = "") -> None:
        super().__init__(message)
        self.code = code


class SetupFault(ProviderError):
    """The provider is up, and it or the gateway is set up wrongly, so trying again will not help."""


@dataclass(frozen=True)
class Metadata:
    """What the discovery document says. A URL that the provider does not offer is empty."""

    jwks_uri: str
    authorization_endpoint: str
    token_endpoint: str
    userinfo_endpoint: str
    end_session_endpoint: str
    takes_basic_auth: bool


class Provider:
    """`metadata` and `refresh_keys` wait for the network, so call them from a worker thread."""

    def __init__(
        self,
        issuer: str,
        min_refresh: float,
        jwks_url: str | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._issuer, self._min_refresh, self._jwks_url, self._clock = issuer, min_refresh, jwks_url, clock
        self._metadata: Metadata | None = None
        self._keys: tuple[SigningKey, ...] = ()
        self._discover_at = self._may_refresh_at = self._keys_fetched_at = -math.inf
        self._discovery_error: ProviderError | None = None
        self._keys_error: ProviderError | None = None
        self._lock = threading.RLock()
        self._room = threading.BoundedSemaphore(MAX_WAITING)

    @contextlib.contextmanager
    def waited_for(self) -> Iterator[None]:
        """Put it around a view's calls, so that a provider which hangs holds up nobody else's sign-in."""
        if not self._room.acquire(blocking=False):
            raise ProviderError(f"{MAX_WAITING} sign-ins are waiting for {self._issuer} already")
        try:
            with step_aside.get()():
                yield
        finally:
            self._room.release()

    def metadata(self) -> Metadata:
        if self._discover_at <= self._clock():
            with self.waited_for():
                self._discover()
        return self._last_metadata()

    def _discover(self) -> None:
        with self._lock:
            if self._discover_at <= self._clock():
                try:
                    self._metadata, wait = discover(self._issuer), FRESH_SECONDS
                except ProviderError as error:
                    logger.error("cannot discover %s: %s", self._issuer, error)
                    self._discovery_error, wait = error, DISCOVERY_RETRY_SECONDS
                self._discover_at = self._clock() + wait

    def _last_metadata(self) -> Metadata:
        if self._metadata is None:
            raise _again(self._discovery_error)
        return self._metadata

    def keys(self) -> tuple[SigningKey, ...]:
        return self._keys if self._clock() - self._keys_fetched_at < MAX_KEY_AGE_SECONDS else ()

    def latest_keys(self) -> tuple[SigningKey, ...]:
        """For a token that the known keys do not fit. If the last fetch failed, the token may yet be good."""
        if self._keys_error or not (keys := self.keys()):
            raise _again(self._keys_error)
        return keys

    def keys_are_stale(self) -> bool:
        return self._clock() - self._keys_fetched_at >= FRESH_SECONDS

    def may_refresh_keys(self) -> bool:
        return self._may_refresh_at <= self._clock()

    def refresh_keys(self) -> None:
        """Fetches the keys at most once in `min_refresh` seconds, whether or not that succeeds."""
        with self._lock:
            if not self.may_refresh_keys():
                return
            try:
                if not self._jwks_url:
                    self._discover()
                url = self._jwks_url or self._last_metadata().jwks_uri
            except ProviderError as error:
                self._keys_error, self._may_refresh_at = error, self._discover_at
                return
            try:
                self._keys = signing_keys(call("GET", url))
                self._keys_fetched_at, self._keys_error = self._clock(), None
                if not self._keys:
                    raise SetupFault(f"{url} holds no RSA, EC or EdDSA key that is fit for signatures")
            except ProviderError as error:
                self._keys_error = error
                logger.error("cannot fetch the keys of %s: %s", self._issuer, error)
            self._may_refresh_at = self._clock() + self._min_refresh


def call(method: str, url: str, *, authorization: str = "", form: Any = None) -> dict[str, Any]:
    """Returns the JSON object of a 200 response, or raises `ProviderError`."""
    headers = {"Authorization": authorization} if authorization else {}
    if (answer := json_object(body_of(method, url, headers, form))) is None:
        raise SetupFault(f"{url} did not answer with a JSON object")
    return answer


def body_of(method: str, url: str, headers: dict[str, str], form: Any = None) -> bytes:
    """Returns the body of a 200 response, or raises `ProviderError`."""
    try:
        status, body = fetch(method, url, headers, data=form)
    except Misconfigured as error:
        raise SetupFault(str(error)) from None
    except NoAnswer as error:
        raise ProviderError(str(error)) from None
    if status == 200:
        return body
    code = (json_object(body) or {}).get("error", "")
    is_outage = status >= 500 or status in (408, 429) or code in OUTAGE_CODES
    raise (ProviderError if is_outage else SetupFault)(f"{url} answered {status} {code!s:.64}".rstrip(), code)


def json_object(body: bytes) -> dict[str, Any] | None:
    try:
        answer = orjson.loads(body)
    except orjson.JSONDecodeError:
        return None
    return answer if isinstance(answer, dict) else None


def _again(error: ProviderError | None) -> ProviderError:
    """A copy, since an exception's traceback grows each time that it is raised."""
    return type(error)(str(error), error.code) if error else ProviderError("it has given no keys")


def discover(issuer: str) -> Metadata:
    # A trailing slash is part of the issuer's name, and is dropped only to build this URL.
    document = call("GET", f"{issuer.rstrip('/')}/.well-known/openid-configuration")
    if document.get("issuer") != issuer:
        raise SetupFault(f"it calls itself {document.get('issuer')!r:.200}; `issuer` must be exactly that")

    def endpoint(name: str) -> str:
        url = document.get(name) or ""
        try:
            if url and not values.secure_url(url).startswith(("https:", issuer.partition("//")[0])):
                raise ValueError("must be an https:// URL")
        except ValueError as error:
            raise SetupFault(f"its {name} {error}") from None
        return str(url)

    if not endpoint("jwks_uri"):
        raise SetupFault("it names no jwks_uri")
    methods = document.get("token_endpoint_auth_methods_supported")
    return Metadata(
        jwks_uri=endpoint("jwks_uri"),
        authorization_endpoint=endpoint("authorization_endpoint"),
        token_endpoint=endpoint("token_endpoint"),
        userinfo_endpoint=endpoint("userinfo_endpoint"),
        end_session_endpoint=endpoint("end_session_endpoint"),
        takes_basic_auth=not isinstance(methods, list) or "client_secret_basic" in methods,
    )
