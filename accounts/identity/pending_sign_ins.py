"""Logins that have left for the provider and not come back.

The browser carries them in a signed cookie, so that a stranger's request writes nothing here.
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
# One for each tab. These two keep the cookie under the 4096 bytes that browsers allow.
MAX_ATTEMPTS = 3
MAX_NEXT_LENGTH = 700

_SALT = "llmflow.login"


class Attempt(NamedTuple):
    state: str
    nonce: str
    code_verifier: str
    added_on: float
    next: str


def local_path(url: str) -> str:
    """Empty unless it leads to this gateway."""
    is_local = url.startswith("/") and url.isprintable() and url_has_allowed_host_and_scheme(url, None)
    return iri_to_uri(url) if is_local and len(iri_to_uri(url)) <= MAX_NEXT_LENGTH else ""


def add(request: HttpRequest, response: HttpResponseBase, attempt: Attempt) -> None:
    _write(request, response, [*_read(request), attempt][-MAX_ATTEMPTS:])


def drop(request: HttpRequest, response: HttpResponseBase, attempt: Attempt) -> None:
    _write(request, response, [other for other in _read(request) if other != attempt])


def spend(request: HttpRequest, state: str) -> Attempt:
    attempt = next((attempt for attempt in _read(request) if credentials.matches(state, attempt.state)), None)
    if attempt is None:
        raise SignInRefused("This sign-in began over 10 minutes ago, or not in this browser.", 400)
    # Twice as long, for a replica whose clock is behind.
    if not session_store.use_state(state, timedelta(seconds=2 * LIFETIME_SECONDS)):
        raise SignInRefused("This sign-in has been used already.", 400)
    return attempt


def _read(request: HttpRequest) -> list[Attempt]:
    try:
        rows = signing.loads(origins.read_cookie(request.COOKIES, origins.LOGIN_COOKIE), salt=_SALT)
    except signing.BadSignature:
        return []
    attempts = (Attempt(*row) for row in rows)
    return [attempt for attempt in attempts if time.time() - attempt.added_on < LIFETIME_SECONDS]


def _write(request: HttpRequest, response: HttpResponseBase, attempts: list[Attempt]) -> None:
    value, seconds = (signing.dumps(attempts, salt=_SALT), LIFETIME_SECONDS) if attempts else ("", 0)
    origins.set_cookie(request, response, origins.LOGIN_COOKIE, value, seconds)
