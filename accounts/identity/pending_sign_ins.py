"""Single sign-ons that have been redirected to the identity provider, and have not come back yet.

The browser carries them in a signed cookie, so that an anonymous request writes nothing to the database.
"""

import time
from datetime import timedelta
from typing import NamedTuple

from django.core import signing
from django.http import HttpRequest, HttpResponseBase
from django.utils.encoding import iri_to_uri
from django.utils.http import url_has_allowed_host_and_scheme

from accounts import credentials
from accounts.identity import origins, session_store
from accounts.identity.refusals import SignInRefused

LIFETIME_SECONDS = 600
# Each tab may have a sign-in pending. These two bounds keep the cookie under browsers' 4096 bytes.
MAX_PENDING = 3
MAX_NEXT_LENGTH = 700

# Twice the lifetime, in case a replica's clock is behind.
_REMEMBERED = timedelta(seconds=2 * LIFETIME_SECONDS)
_SALT = "llmflow.login"
_USED = "This sign-in has been used already."


class PendingSignIn(NamedTuple):
    state: str
    nonce: str
    code_verifier: str
    added_on: float
    next: str
    # The organisation at whose provider it is, or None for the gateway's own.
    org_id: int | None = None


def local_path(url: str) -> str:
    """The URL if it is a path on this gateway, and otherwise empty."""
    is_local = url.startswith("/") and url.isprintable() and url_has_allowed_host_and_scheme(url, None)
    return iri_to_uri(url) if is_local and len(iri_to_uri(url)) <= MAX_NEXT_LENGTH else ""


def add(request: HttpRequest, response: HttpResponseBase, sign_in: PendingSignIn) -> None:
    _write(request, response, [*_read(request), sign_in][-MAX_PENDING:])


def drop(request: HttpRequest, response: HttpResponseBase, sign_in: PendingSignIn) -> None:
    _write(request, response, [other for other in _read(request) if other != sign_in])


def find(request: HttpRequest, state: str) -> PendingSignIn:
    sign_in = next((sign_in for sign_in in _read(request) if credentials.matches(state, sign_in.state)), None)
    if sign_in is None:
        raise SignInRefused("This sign-in began over 10 minutes ago, or not in this browser.", 400)
    if session_store.is_state_used(state):
        raise SignInRefused(_USED, 400)
    return sign_in


def use_up(sign_in: PendingSignIn) -> None:
    """Call it once the provider has vouched for someone, so that made-up codes write nothing."""
    if not session_store.use_state(sign_in.state, _REMEMBERED):
        raise SignInRefused(_USED, 400)


def tie_code_to(issuer: str, code: str) -> None:
    """For an answer that does not say which provider it is from, before its code is sent to `issuer`.

    One provider can send a browser on to another, whose code then comes back as if it were the first one's
    (RFC 9700, 4.4). Whoever is handed a code in that way must not be able to sign in with it.
    """
    if session_store.use_state(f"code {code}", _REMEMBERED):
        session_store.use_state(f"{issuer} {code}", _REMEMBERED)


def check_code(issuer: str, code: str) -> None:
    """Refuses a code that has been sent to another provider."""
    if session_store.is_state_used(f"code {code}") and not session_store.is_state_used(f"{issuer} {code}"):
        raise SignInRefused(_USED, 400)


def _read(request: HttpRequest) -> list[PendingSignIn]:
    try:
        rows = signing.loads(origins.read_cookie(request.COOKIES, origins.LOGIN_COOKIE), salt=_SALT)
    except signing.BadSignature:
        return []
    pending = (PendingSignIn(*row) for row in rows)
    return [sign_in for sign_in in pending if time.time() - sign_in.added_on < LIFETIME_SECONDS]


def _write(request: HttpRequest, response: HttpResponseBase, pending: list[PendingSignIn]) -> None:
    value, seconds = (signing.dumps(pending, salt=_SALT), LIFETIME_SECONDS) if pending else ("", 0)
    origins.set_cookie(request, response, origins.LOGIN_COOKIE, value, seconds)
