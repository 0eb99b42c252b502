"""Authenticates the identity provider's SCIM requests, and knows the URL that it calls."""

import logging
import math
from collections.abc import Callable
from typing import Any

from django.http import HttpRequest, HttpResponse

from accounts import auth_failures, credentials
from accounts.actor import Actor
from accounts.scim.errors import error_response
from llmflow.core import config
from llmflow.core.config.secrets import SecretError, read_secret
from llmflow.core.http import GatewayRequest, own_origin

logger = logging.getLogger(__name__)


def provider_actor(request_id: str = "") -> Actor:
    return Actor.operator("identity provider", "scim", request_id)


def base_url(request: HttpRequest) -> str:
    active = config.current()
    if active.scim and active.scim.base_url:
        return active.scim.base_url
    return f"{active.public_url or own_origin(request)}/scim/v2"


def provider_only(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """Takes the place of django-scim2's own check, which admits anyone signed in and logs bodies."""

    def checked(request: GatewayRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return _refusal(request) or view(request, *args, **kwargs)

    return checked


def _refusal(request: GatewayRequest) -> HttpResponse | None:
    active = config.current()
    if not (token := credentials.bearer_token(request.headers.get("authorization", ""))):
        return _unauthenticated()
    try:
        if active.scim and credentials.matches(token, read_secret(active.scim.token_file, active)):
            return None
    except SecretError as error:
        logger.error("cannot read the SCIM token: %s", error, extra={"request_id": request.request_id})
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
