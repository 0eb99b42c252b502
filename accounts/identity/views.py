"""The views that begin and finish a single sign-on, and the page that explains a refusal."""

import base64
import hashlib
import logging
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from django.db import InterfaceError, OperationalError
from django.http import HttpResponse, HttpResponseRedirect
from django.template import Context, Engine
from django.urls import reverse
from django.utils.safestring import mark_safe
from django.views.decorators.http import require_GET

from accounts import auth_failures
from accounts.identity import origins, pending_sign_ins, sessions, sso, sso_roles
from accounts.identity.models import Session
from accounts.identity.pending_sign_ins import PendingSignIn
from accounts.identity.provider import OUTAGE_CODES, ProviderError, SetupFault
from accounts.identity.refusals import SignInRefused, counting_failures
from accounts.identity.verification import InvalidToken
from llmflow.core import config
from llmflow.core.config.secrets import SecretError
from llmflow.core.http import GatewayRequest

logger = logging.getLogger(__name__)

# The refusal page has its own template engine and inline style, since accounts may not use the console's.
_TEMPLATES = Path(__file__).parent / "templates" / "identity"
_ENGINE = Engine(dirs=[str(_TEMPLATES)])
_STYLE = (_TEMPLATES / "refused.css").read_text()
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_POLICY = f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; img-src data:; frame-ancestors 'none'"
# OAuth's error codes that blame the gateway's request, and not the person.
_SETUP_CODES = (
    "invalid_client",
    "invalid_request",
    "invalid_scope",
    "unauthorized_client",
    "unsupported_response_type",
)


def explains_refusals(view: Callable[[GatewayRequest], HttpResponse]) -> Callable[[Any], HttpResponse]:
    @wraps(view)
    def explaining(request: GatewayRequest) -> HttpResponse:
        try:
            return view(request)
        except SignInRefused as error:
            return _refused(request, error)
        except (ProviderError, SecretError, OperationalError, InterfaceError) as error:
            logger.error("cannot sign anyone in: %s", error, extra={"request_id": request.request_id})
            if isinstance(error, SetupFault):
                return _refused(request, _set_up_wrongly(str(error)))
            what = "its identity provider" if isinstance(error, ProviderError) else "something that it needs"
            message = f"The gateway got no usable answer from {what}. Try again shortly."
            return _refused(request, SignInRefused(message, 503))

    return explaining


@require_GET
@explains_refusals
def login(request: GatewayRequest) -> HttpResponse:
    """Reach it by a link, since `form-action 'self'` stops a form's redirect to the provider."""
    # The library writes the sign-in to Django's session, so give it a dictionary and copy that to our cookie.
    noted: dict[str, Any] = {}
    request.session = noted  # type: ignore[assignment]
    response: HttpResponse = sso.AuthorizationRequest().get(request)
    ((state, details),) = noted["oidc_states"].items()
    next_path = pending_sign_ins.local_path(request.GET.get("next", ""))
    pending_sign_ins.add(request, response, PendingSignIn(state=state, next=next_path, **details))
    return response


@require_GET
@explains_refusals
def callback(request: GatewayRequest) -> HttpResponse:
    """Replaces the library's view, in which states never expire and any site can sign a visitor out."""
    backend = sso.Backend()
    backend.link_holder = sessions.link_holder(request)
    with counting_failures(request):
        try:
            sign_in = pending_sign_ins.find(request, request.GET.get("state", ""))
            _check_callback(request, backend.sso.issuer)
            user = backend.authenticate(request, nonce=sign_in.nonce, code_verifier=sign_in.code_verifier)
            pending_sign_ins.use_up(sign_in)
        except (SignInRefused, InvalidToken) as error:
            if not auth_failures.limit.retry_after(request.client_address):
                # Only the claims' names are logged, since their values are personal data.
                claim_names = f"{sorted(backend.claims)!s:.1000}"
                extra = {"request_id": request.request_id}
                logger.warning("refused a login: %s (claims: %s)", error, claim_names, extra=extra)
            if isinstance(error, InvalidToken):
                raise SignInRefused(f"The identity provider's token was not accepted: {error}.") from None
            raise
    response = HttpResponseRedirect(sign_in.next or reverse("session"))
    claims = sso_roles.matched_claims(backend.sso, backend.claims)
    sessions.begin(request, response, Session.Method.SSO, user, claims=claims, id_token=backend.id_token)
    pending_sign_ins.drop(request, response, sign_in)
    return response


def _check_callback(request: GatewayRequest, issuer: str) -> None:
    if request.GET.get("iss", issuer) != issuer:
        raise SignInRefused("The answer came from another identity provider.")
    if error := request.GET.get("error"):
        reason = request.GET.get("error_description") or error
        if error in _SETUP_CODES:
            raise _set_up_wrongly(f"it answered {error}: {reason:.300}")
        if error in OUTAGE_CODES:
            raise SignInRefused(
                f"The identity provider is in trouble. Try again shortly. It says: {reason:.300}", 503
            )
        raise SignInRefused(f"The identity provider did not sign you in: {reason:.300}")
    if not request.GET.get("code"):
        raise SignInRefused("The identity provider sent no code.", 400)


def _set_up_wrongly(cause: str) -> SignInRefused:
    advice = "Single sign-on is set up wrongly. Tell the gateway's operator this about the identity provider"
    return SignInRefused(f"{advice}: {cause}.", 500)


def _refused(request: GatewayRequest, refusal: SignInRefused) -> HttpResponse:
    settings = config.current().sso
    context = {
        "reason": str(refusal),
        "request_id": request.request_id,
        # The retry uses the callback's host, since a sign-in that began on another lacks its cookie.
        "retry_url": settings and f"{origins.origin_of(settings.redirect_url)}{reverse('sso-login')}",
        "style": mark_safe(_STYLE),
    }
    page = _ENGINE.get_template("refused.html").render(Context(context))
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-store"}
    return HttpResponse(page, status=refusal.status, headers=headers)
