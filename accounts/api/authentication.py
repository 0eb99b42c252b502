from typing import Any, cast

from rest_framework import exceptions
from rest_framework.authentication import BaseAuthentication
from rest_framework.permissions import SAFE_METHODS, BasePermission
from rest_framework.request import Request
from rest_framework.throttling import BaseThrottle

from accounts import auth_failures, change_rates, credentials
from accounts.actor import Actor
from accounts.models import User
from accounts.services.tokens import actor_of, find_token, is_master_key, may_be_tried
from llmflow.core.http import GatewayRequest


class BearerAuthentication(BaseAuthentication):
    """Accepts an admin token or the master key, and leaves the `Actor` in `request.auth`."""

    def authenticate(self, request: Request) -> tuple[User | None, Actor] | None:
        if not (token := credentials.bearer_token(request.headers.get("authorization", ""))):
            return None
        origin = cast(GatewayRequest, request)
        if found := find_token(token):
            return found.user, actor_of(found, origin.request_id)
        if may_be_tried(token, origin.client_address) and is_master_key(token):
            return None, Actor.operator("master key", "api", origin.request_id)
        if wait := auth_failures.limit.count(origin.client_address, token):
            raise exceptions.Throttled(wait, "Too many failed authentications from your network.")
        raise exceptions.AuthenticationFailed("The token is not valid.")

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


class HasActor(BasePermission):
    """Requires only authentication. The services and `visible_to` decide what the actor may do."""

    def has_permission(self, request: Request, view: Any) -> bool:
        return isinstance(request.auth, Actor)


class ChangeRate(BaseThrottle):
    def allow_request(self, request: Request, view: Any) -> bool:
        """Whatever ends access is never refused. Each such change undoes one that was counted."""
        is_free = request.method in (*SAFE_METHODS, "DELETE") or request.path.endswith(
            ("/suspend", "/offboard", "/logout")
        )
        if not is_free and (wait := change_rates.limit.take(cast(Actor, request.auth))):
            raise exceptions.Throttled(wait, change_rates.TOO_MANY)
        return True
