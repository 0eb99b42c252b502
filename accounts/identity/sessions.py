"""Browser sessions. No middleware is involved: a view asks. These query, so call them from sync code.

    current(request)            The `SignedIn` of a request, or None. Its `actor` has today's roles.
    of_socket(scope)            The same for a WebSocket; None from another origin. Ask again now and then.
    check_csrf(request, who)    Call it on every request. A write raises `PermissionDenied` unless it
                                comes from our own pages, with `who.csrf_token` in the header X-CSRF-Token or
                                in the form field `CSRF_FIELD`.

    sign_in(request, response, secret)        By admin token or master key, posted from our own pages.
    redeem_link(request, response, secret)    By the secret in /console/link/SECRET.
    sign_out(request, response)               After `check_csrf`. Returns the provider's logout URL, or None.

Those three write the cookie onto the response that they are given, typically a redirect. The first two raise
`SignInRefused`, whose text is for the person and whose `status` is for the page.

With an `sso` block, /admin/login?next=/console/ signs in through the provider. Link to it: a form's redirect
to another site, like one to the provider's logout URL, is stopped by `form-action 'self'`.

A session ends at sign-out, after `sso.session_ttl` (8 hours), when its person is disabled or deactivated,
and when the token or master key that began it is no longer valid.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, cast

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponseBase, parse_cookie
from django.utils.crypto import salted_hmac

from accounts import credentials
from accounts.actor import Actor
from accounts.identity import origins, session_store, sso
from accounts.identity.models import Session
from accounts.identity.refusals import SignInRefused, counting_failures
from accounts.models import AdminToken, User
from accounts.services.tokens import is_master_key, user_of_token
from llmflow.core.http import GatewayRequest
from llmflow.core.request_ids import new_request_id

CSRF_FIELD = "csrf_token"
SAFE_METHODS = ("GET", "HEAD", "OPTIONS")

_ELSEWHERE = "This request came from another site. If it did not, `public_url` is not the gateway's address."


@dataclass(frozen=True)
class SignedIn:
    actor: Actor
    csrf_token: str
    # One of `Session.Method`.
    method: str
    expires_at: datetime


def current(request: HttpRequest, surface: str = "console") -> SignedIn | None:
    return _signed_in(_secret_of(request), surface, _id_of(request))


def of_socket(scope: Mapping[str, Any]) -> SignedIn | None:
    headers = {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in scope["headers"]}
    # Any site may open a socket to us, and its origin is the only sign of that.
    if not origins.is_own_origin(headers.get("origin", ""), headers.get("host", "")):
        return None
    secret = origins.read_cookie(parse_cookie(headers.get("cookie", "")), origins.SESSION_COOKIE)
    return _signed_in(secret, "console", new_request_id())


def check_csrf(request: HttpRequest, who: SignedIn) -> None:
    if request.method in SAFE_METHODS:
        return
    if _is_from_elsewhere(request):
        raise PermissionDenied(_ELSEWHERE)
    offered = request.headers.get("x-csrf-token") or request.POST.get(CSRF_FIELD, "")
    if not credentials.matches(offered, who.csrf_token):
        raise PermissionDenied("The CSRF token is missing or belongs to another session. Reload the page.")


def sign_in(request: HttpRequest, response: HttpResponseBase, secret: str) -> SignedIn:
    # Or another site could sign a visitor in to an account of its own.
    if _is_from_elsewhere(request):
        raise SignInRefused(_ELSEWHERE)
    secret = secret.strip()
    with counting_failures(request):
        if user := user_of_token(secret):
            token = AdminToken.objects.get(secret_hash=credentials.digest(secret))
            return begin(request, response, Session.Method.TOKEN, user, token=token)
        if is_master_key(secret):
            return begin(request, response, Session.Method.MASTER_KEY, None)
        if secret.startswith(credentials.KEY_PREFIX):
            raise SignInRefused("That is an API key, which calls models. An admin token starts with llma-.")
        raise SignInRefused("That is neither a valid admin token nor the master key.")


def redeem_link(request: HttpRequest, response: HttpResponseBase, secret: str) -> SignedIn:
    with counting_failures(request):
        if not (link := session_store.use_login_link(secret)):
            raise SignInRefused("This link has been used or has expired. `llmflow login-link` makes another.")
    return begin(request, response, Session.Method.LINK, link.user)


def begin(
    request: HttpRequest, response: HttpResponseBase, method: str, user: User | None, **fields: Any
) -> SignedIn:
    """Gives the browser a new session, in place of any that it had."""
    session, secret = session_store.start_session(method, user, _id_of(request), **fields)
    if replaced := session_store.find_session(_secret_of(request)):
        session_store.end_session(replaced, _id_of(request))
    origins.set_cookie(request, response, origins.SESSION_COOKIE, secret, session_store.session_seconds())
    return _describe(session, secret, "console", _id_of(request))


def sign_out(request: HttpRequest, response: HttpResponseBase) -> str | None:
    origins.set_cookie(request, response, origins.SESSION_COOKIE, "", 0)
    if not (session := session_store.find_session(secret := _secret_of(request))):
        return None
    session_store.end_session(session, _id_of(request))
    return (
        sso.logout_url(session_store.id_token_of(session, secret))
        if session.method == Session.Method.SSO
        else None
    )


def _signed_in(secret: str, surface: str, request_id: str) -> SignedIn | None:
    session = session_store.find_session(secret)
    return _describe(session, secret, surface, request_id) if session else None


def _describe(session: Session, secret: str, surface: str, request_id: str) -> SignedIn:
    # Derived from the cookie, so that it is stored nowhere.
    csrf_token = salted_hmac("llmflow.csrf", secret, algorithm="sha256").hexdigest()
    actor = session_store.actor_of(session, surface, request_id)
    return SignedIn(actor, csrf_token, session.method, session.expires_at)


def _is_from_elsewhere(request: HttpRequest) -> bool:
    marked, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if marked not in (None, "same-origin", "none"):
        return True
    # A page of ours that sends no referrer has the origin "null".
    if origin is None or (origin, marked) == ("null", "same-origin"):
        return False
    return not origins.is_own_origin(origin, request.headers.get("host", ""))


def _secret_of(request: HttpRequest) -> str:
    return origins.read_cookie(request.COOKIES, origins.SESSION_COOKIE)


def _id_of(request: HttpRequest) -> str:
    return cast(GatewayRequest, request).request_id
