"""The views that begin and finish a single sign-on, and the page that explains a refusal."""

import base64
import hashlib
import logging
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from django.db import InterfaceError, OperationalError
from django.http import HttpResponse, HttpResponseRedirect
from django.template import Context, Engine
from django.urls import reverse
from django.utils.safestring import mark_safe
from django.views.decorators.http import require_GET

from accounts import auth_failures, provider_blocks
from accounts.identity import pending_sign_ins, sessions, sso, sso_roles
from accounts.identity.models import Session
from accounts.identity.pending_sign_ins import PendingSignIn
from accounts.identity.provider import OUTAGE_CODES, ProviderError, SetupFault
from accounts.identity.refusals import SignInRefused, counting_failures
from accounts.identity.verification import InvalidToken
from accounts.models import Organisation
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


class SignInRequest(GatewayRequest):
    # Where to begin again at the same provider, once the view knows which that is.
    retry_url: str | None


def explains_refusals(view: Callable[[SignInRequest], HttpResponse]) -> Callable[[Any], HttpResponse]:
    @wraps(view)
    def explaining(request: SignInRequest) -> HttpResponse:
        request.retry_url = provider_blocks.sign_in_url(None) if not _has_org_providers() else None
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
def login(request: SignInRequest) -> HttpResponse:
    """Reach it by a link, since `form-action 'self'` stops a form's redirect to the provider."""
    next_path = pending_sign_ins.local_path(request.GET.get("next", ""))
    name = request.GET.get("org", "")
    if not (name or config.current().sso) and _has_org_providers():
        if len(config.current().sso_blocks) > 1:
            return HttpResponseRedirect(f"/console/sign-in?{urlencode({'next': next_path})}")
        (name,) = config.current().sso_blocks
    try:
        org = provider_blocks.org_named(name.replace("\0", " "))
    except Organisation.DoesNotExist:
        raise SignInRefused(sso.NOT_FOR_ORG, 404) from None
    request.retry_url = provider_blocks.sign_in_url(org)
    # The library writes the sign-in to Django's session, so give it a dictionary and copy that to our cookie.
    noted: dict[str, Any] = {}
    request.session = noted  # type: ignore[assignment]
    response: HttpResponse = sso.AuthorizationRequest(org).get(request)
    ((state, details),) = noted["oidc_states"].items()
    sign_in = PendingSignIn(state=state, next=next_path, org_id=org.pk if org else None, **details)
    pending_sign_ins.add(request, response, sign_in)
    return response


@require_GET
@explains_refusals
def callback(request: SignInRequest) -> HttpResponse:
    """Replaces the library's view, in which states never expire and any site can sign a visitor out."""
    if not config.current().sso_blocks:
        raise SignInRefused(sso.NOT_SET_UP, 404)
    backend = None
    with counting_failures(request):
        try:
            sign_in = pending_sign_ins.find(request, request.GET.get("state", ""))
            org = Organisation.objects.get(pk=sign_in.org_id) if sign_in.org_id else None
            request.retry_url = provider_blocks.sign_in_url(org)
            backend = sso.Backend(org)
            backend.link_holder = sessions.link_holder(request)
            _check_callback(request, backend)
            user = backend.authenticate(request, nonce=sign_in.nonce, code_verifier=sign_in.code_verifier)
            pending_sign_ins.use_up(sign_in)
        except (SignInRefused, InvalidToken) as error:
            if not auth_failures.limit.retry_after(request.client_address):
                # Only the claims' names are logged, since their values are personal data.
                claim_names = f"{sorted(backend.claims if backend else ())!s:.1000}"
                extra = {"request_id": request.request_id}
                logger.warning("refused a login: %s (claims: %s)", error, claim_names, extra=extra)
            if isinstance(error, InvalidToken):
                raise SignInRefused(f"The identity provider's token was not accepted: {error}.") from None
            raise
    response = HttpResponseRedirect(sign_in.next or reverse("session"))
    claims = sso_roles.matched_claims(backend.sso, backend.claims)
    sessions.begin(
        request, response, Session.Method.SSO, user, org=org, claims=claims, id_token=backend.id_token
    )
    pending_sign_ins.drop(request, response, sign_in)
    return response


def _has_org_providers() -> bool:
    return any(config.current().sso_blocks)


def _check_callback(request: GatewayRequest, backend: sso.Backend) -> None:
    issuer = backend.sso.issuer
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
    if not (code := request.GET.get("code")):
        raise SignInRefused("The identity provider sent no code.", 400)
    if len(config.current().sso_blocks) > 1:
        if backend.org and "iss" not in request.GET:
            pending_sign_ins.tie_code_to(issuer, code)
        pending_sign_ins.check_code(issuer, code)


def _set_up_wrongly(cause: str) -> SignInRefused:
    advice = "Single sign-on is set up wrongly. Tell the gateway's operator this about the identity provider"
    return SignInRefused(f"{advice}: {cause}.", 500)


def _refused(request: SignInRequest, refusal: SignInRefused) -> HttpResponse:
    context = {
        "reason": str(refusal),
        "request_id": request.request_id,
        "retry_url": request.retry_url,
        "may_switch": refusal.status == 403,
        "style": mark_safe(_STYLE),
    }
    page = _ENGINE.get_template("refused.html").render(Context(context))
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-store"}
    return HttpResponse(page, status=refusal.status, headers=headers)
