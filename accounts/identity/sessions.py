"""Browser sessions. There is no middleware: a view calls these, from sync code, since they query.

Signing in and out write the cookie onto the response that they are given, typically a redirect.
A session ends at sign-out, after `sso.session_ttl` (8 hours), when its person is disabled or deactivated,
and when the token, link or master key that began it is no longer valid.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, cast

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponseBase, parse_cookie
from django.utils import timezone
from django.utils.crypto import salted_hmac

from accounts import change_rates, credentials
from accounts.actor import Actor
from accounts.identity import origins, session_store, sso
from accounts.identity.models import Session
from accounts.identity.refusals import SignInRefused, counting_failures
from accounts.models import User
from accounts.services.base import locked_transaction
from accounts.services.tokens import find_token, is_master_key
from llmflow.core.http import GatewayRequest
from llmflow.core.request_ids import new_request_id

CSRF_FIELD = "csrf_token"
# A random value in the form of a link's page, and how long posting that form again gives the same session.
SHOWING_FIELD, DOUBLE_CLICK = "showing", timedelta(seconds=30)
SAFE_METHODS = ("GET", "HEAD", "OPTIONS")

_CROSS_SITE = "This request came from another site. If it did not, `public_url` is not the gateway's address."


@dataclass(frozen=True)
class SignedIn:
    actor: Actor
    csrf_token: str
    # One of `Session.Method`.
    method: str
    expires_at: datetime


def current(request: HttpRequest, surface: str = "console") -> SignedIn | None:
    return _find_signed_in(_secret_of(request), surface, _request_id(request))


def link_holder(request: HttpRequest) -> User | None:
    """The person whose one-time link began this browser's session. Having had it proves who they are."""
    session = session_store.find_session(_secret_of(request))
    return session.user if session and session.method == Session.Method.LINK else None


def of_socket(scope: Mapping[str, Any]) -> SignedIn | None:
    """Who opened a WebSocket. The session may end while the socket is open, so ask again now and then."""
    headers = {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in scope["headers"]}
    # Any site's page may open a WebSocket with our cookie, and only the Origin header reveals that.
    if not origins.is_own_origin(headers.get("origin", ""), headers.get("host", "")):
        return None
    secret = origins.read_cookie(parse_cookie(headers.get("cookie", "")), origins.SESSION_COOKIE)
    return _find_signed_in(secret, "console", new_request_id())


def check_csrf(request: HttpRequest, who: SignedIn) -> None:
    """Call it on every request. A write must come from our own pages, and carry `who.csrf_token`."""
    if request.method in SAFE_METHODS:
        return
    if _is_cross_site(request):
        raise PermissionDenied(_CROSS_SITE)
    offered = request.headers.get("x-csrf-token") or request.POST.get(CSRF_FIELD, "")
    if not credentials.matches(offered, who.csrf_token):
        raise PermissionDenied("The CSRF token is missing or belongs to another session. Reload the page.")


def check_same_site(request: HttpRequest) -> None:
    """Otherwise another site could sign a visitor in to an account that it controls."""
    if _is_cross_site(request):
        raise SignInRefused(_CROSS_SITE)


def sign_in(request: HttpRequest, response: HttpResponseBase, secret: str) -> None:
    """Signs in with an admin token or the master key, or raises `SignInRefused`."""
    check_same_site(request)
    secret = secret.strip()
    if token := find_token(secret):
        # Each sign-in stays in the audit log for good, as a change does.
        if wait := change_rates.limit.take(Actor.for_user(token.user)):
            raise SignInRefused(change_rates.refusal(wait), 429)
        return begin(request, response, Session.Method.TOKEN, token.user, token=token)
    if is_master_key(secret):
        return begin(request, response, Session.Method.MASTER_KEY, None)
    with counting_failures(request, secret):
        if secret.startswith(credentials.KEY_PREFIXES):
            raise SignInRefused("That is an API key, which calls models. An admin token starts with llma-.")
        raise SignInRefused("That is neither a valid admin token nor the master key.")


def redeem_link(request: HttpRequest, response: HttpResponseBase, secret: str) -> None:
    """Signs in with the secret of a one-time link, or raises `SignInRefused`."""
    ours = session_secret_for(request, secret)
    # It reads first, so that a guess takes no lock.
    if session_store.has_login_link(secret):
        with locked_transaction():
            if link := session_store.use_login_link(secret):
                fields = {"link_made_by": link.made_by, "secret": ours}
                begin(request, response, Session.Method.LINK, link.user, **fields)
                return
    with counting_failures(request, secret):
        if not resume(request, response, ours):
            raise SignInRefused("This link has been used or has expired. Ask whoever sent it for a new one.")


def session_secret_for(request: HttpRequest, link_secret: str) -> str:
    """The same each time that one showing of a link's page is posted, and otherwise never."""
    showing = request.POST.get(SHOWING_FIELD) or credentials.new_secret("")
    return salted_hmac("llmflow.link", f"{link_secret} {showing}", algorithm="sha256").hexdigest()


def resume(request: HttpRequest, response: HttpResponseBase, secret: str) -> bool:
    """For a double click, after which a browser drops the answer that held the session's cookie."""
    session = session_store.find_session(secret)
    if not session or timezone.now() - session.created_at > DOUBLE_CLICK:
        return False
    origins.set_cookie(request, response, origins.SESSION_COOKIE, secret, session_store.session_seconds())
    return True


def begin(
    request: HttpRequest, response: HttpResponseBase, method: str, user: User | None, **fields: Any
) -> None:
    """Gives the browser a new session, in place of any that it had."""
    secret = session_store.start_session(method, user, _request_id(request), **fields)
    if replaced := session_store.find_session(_secret_of(request)):
        session_store.end_session(replaced, _request_id(request))
    seconds = session_store.session_seconds(fields.get("org"))
    origins.set_cookie(request, response, origins.SESSION_COOKIE, secret, seconds)


def sign_out(request: HttpRequest, response: HttpResponseBase) -> str | None:
    """Returns the provider's logout URL, if any. Link to it: `form-action` stops a form's redirect there."""
    origins.set_cookie(request, response, origins.SESSION_COOKIE, "", 0)
    if not (session := session_store.find_session(secret := _secret_of(request))):
        return None
    session_store.end_session(session, _request_id(request))
    if session.method != Session.Method.SSO:
        return None
    return sso.logout_url(session.org, session_store.id_token_of(session, secret))


def _find_signed_in(secret: str, surface: str, request_id: str) -> SignedIn | None:
    if not (session := session_store.find_session(secret)):
        return None
    # The CSRF token is derived from the cookie, so that it need not be stored.
    csrf_token = salted_hmac("llmflow.csrf", secret, algorithm="sha256").hexdigest()
    actor = session_store.actor_of(session, surface, request_id)
    return SignedIn(actor, csrf_token, session.method, session.expires_at)


def _is_cross_site(request: HttpRequest) -> bool:
    fetch_site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if fetch_site not in (None, "same-origin", "none"):
        return True
    # A page of ours that sends no referrer has the origin "null".
    if origin is None or (origin, fetch_site) == ("null", "same-origin"):
        return False
    return not origins.is_own_origin(origin, request.headers.get("host", ""))


def _secret_of(request: HttpRequest) -> str:
    return origins.read_cookie(request.COOKIES, origins.SESSION_COOKIE)


def _request_id(request: HttpRequest) -> str:
    return cast(GatewayRequest, request).request_id
