"""The two ends of a login at the provider, and the page for one that is refused."""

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

from accounts.identity import origins, pending_sign_ins, sessions, sso, sso_roles
from accounts.identity.models import Session
from accounts.identity.pending_sign_ins import Attempt
from accounts.identity.provider import ProviderError
from accounts.identity.refusals import SignInRefused, counting_failures
from accounts.identity.verification import InvalidToken
from llmflow.core import config
from llmflow.core.config.secrets import SecretError
from llmflow.core.http import GatewayRequest

logger = logging.getLogger(__name__)

# The page stands alone, with its style inside it, since this app knows nothing of the console's files.
_TEMPLATES = Path(__file__).parent / "templates" / "identity"
_ENGINE = Engine(dirs=[str(_TEMPLATES)])
_STYLE = (_TEMPLATES / "refused.css").read_text()
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_POLICY = f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; img-src data:; frame-ancestors 'none'"


def explains_refusals(view: Callable[[GatewayRequest], HttpResponse]) -> Callable[[Any], HttpResponse]:
    @wraps(view)
    def explaining(request: GatewayRequest) -> HttpResponse:
        try:
            return view(request)
        except SignInRefused as error:
            return _refused(request, error)
        except (ProviderError, SecretError, OperationalError, InterfaceError) as error:
            logger.error("cannot sign anyone in: %s", error, extra={"request_id": request.request_id})
            what = "its identity provider" if isinstance(error, ProviderError) else "something that it needs"
            message = f"The gateway got no usable answer from {what}. Try again shortly."
            return _refused(request, SignInRefused(message, 503))

    return explaining


@require_GET
@explains_refusals
def login(request: GatewayRequest) -> HttpResponse:
    # The library notes the attempt in Django's session. A dictionary stands in, and is moved to our cookie.
    noted: dict[str, Any] = {}
    request.session = noted  # type: ignore[assignment]
    response: HttpResponse = sso.AuthorizationRequest().get(request)
    ((state, details),) = noted["oidc_states"].items()
    next_path = pending_sign_ins.local_path(request.GET.get("next", ""))
    pending_sign_ins.add(request, response, Attempt(state=state, next=next_path, **details))
    return response


@require_GET
@explains_refusals
def callback(request: GatewayRequest) -> HttpResponse:
    """In place of the library's view, whose states never expire and which any page can sign one out with."""
    backend = sso.Backend()
    with counting_failures(request):
        try:
            attempt = pending_sign_ins.spend(request, request.GET.get("state", ""))
            _check_answer(request, backend.sso.issuer)
            user = backend.authenticate(request, nonce=attempt.nonce, code_verifier=attempt.code_verifier)
        except (SignInRefused, InvalidToken) as error:
            # Their names alone: the values are personal.
            arrived = f"{sorted(backend.claims)!s:.1000}"
            extra = {"request_id": request.request_id}
            logger.warning("refused a login: %s (claims: %s)", error, arrived, extra=extra)
            if isinstance(error, InvalidToken):
                raise SignInRefused(f"The identity provider's token was not accepted: {error}.") from None
            raise
    response = HttpResponseRedirect(attempt.next or reverse("session"))
    claims = sso_roles.matched_claims(backend.sso, backend.claims)
    sessions.begin(request, response, Session.Method.SSO, user, claims=claims, id_token=backend.id_token)
    pending_sign_ins.drop(request, response, attempt)
    return response


def _check_answer(request: GatewayRequest, issuer: str) -> None:
    if request.GET.get("iss", issuer) != issuer:
        raise SignInRefused("The answer came from another identity provider.")
    if error := request.GET.get("error"):
        reason = request.GET.get("error_description") or error
        raise SignInRefused(f"The identity provider did not sign you in: {reason:.300}")
    if not request.GET.get("code"):
        raise SignInRefused("The identity provider sent no code.", 400)


def _refused(request: GatewayRequest, refusal: SignInRefused) -> HttpResponse:
    settings = config.current().sso
    context = {
        "reason": str(refusal),
        "request_id": request.request_id,
        # On the callback's own host, in case having begun on another is what went wrong.
        "retry_url": settings and f"{origins.origin_of(settings.redirect_url)}{reverse('sso-login')}",
        "style": mark_safe(_STYLE),
    }
    page = _ENGINE.get_template("refused.html").render(Context(context))
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-store"}
    return HttpResponse(page, status=refusal.status, headers=headers)
