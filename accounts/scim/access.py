"""Authenticates the identity provider's SCIM requests, and knows the URL that it calls."""

import logging
import math
from collections.abc import Callable
from typing import Any

from django.http import HttpRequest, HttpResponse

from accounts import auth_failures, credentials, provider_blocks
from accounts.actor import Actor
from accounts.models import Organisation
from accounts.scim.errors import error_response
from llmflow.core import config
from llmflow.core.config.secrets import SecretError, read_secret
from llmflow.core.http import GatewayRequest, own_origin

logger = logging.getLogger(__name__)


class ProviderRequest(GatewayRequest):
    """A request whose token has been checked."""

    # The organisation whose token it is, or None for that of the top-level block.
    org: Organisation | None


def provider_actor(request_id: str = "") -> Actor:
    return Actor.operator("identity provider", "scim", request_id)


def base_url(request: HttpRequest) -> str:
    active = config.current()
    scim = provider_blocks.blocks_of(getattr(request, "org", None)).scim
    if scim and scim.base_url:
        return scim.base_url
    return f"{active.public_url or own_origin(request)}/scim/v2"


def provider_only(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """Takes the place of django-scim2's own check, which admits anyone signed in and logs bodies."""

    def checked(request: ProviderRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return _refusal(request) or view(request, *args, **kwargs)

    return checked


def _refusal(request: ProviderRequest) -> HttpResponse | None:
    """If there is none, it has set `request.org`."""
    active = config.current()
    if not (token := credentials.bearer_token(request.headers.get("authorization", ""))):
        return _unauthenticated()
    holders, fault = [], ""
    for org, scim in active.scim_blocks.items():
        try:
            if credentials.matches(token, read_secret(scim.token_file, active)):
                holders.append(org)
        except SecretError as error:
            fault = str(error)
    if len(holders) == 1:
        request.org = provider_blocks.org_named(holders[0])
        return (
            error_response(403, f"{request.org} is disabled.")
            if request.org and request.org.disabled
            else None
        )
    if holders or fault:
        cause = "several scim blocks have the same one" if holders else fault
        logger.error("cannot check a SCIM token: %s", cause, extra={"request_id": request.request_id})
        return error_response(503, "The gateway cannot check the token. Try again.")
    if wait := auth_failures.limit.count(request.client_address, token):
        response = error_response(429, "Too many failed authentications from your network.")
        response["Retry-After"] = math.ceil(wait)
        return response
    return _unauthenticated()


def _unauthenticated() -> HttpResponse:
    response = error_response(401, "Send the gateway's SCIM token as a bearer token.")
    response["WWW-Authenticate"] = "Bearer"
    return response
