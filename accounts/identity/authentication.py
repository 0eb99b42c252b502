from rest_framework.authentication import BaseAuthentication
from rest_framework.request import Request

from accounts.actor import Actor
from accounts.identity import sessions
from accounts.models import User


class SessionAuthentication(BaseAuthentication):
    """Accepts a browser's session on the admin API, and leaves the `Actor` in `request.auth`."""

    def authenticate(self, request: Request) -> tuple[User | None, Actor] | None:
        if not (who := sessions.current(request._request, "api")):
            return None
        sessions.check_csrf(request._request, who)
        return who.actor.user, who.actor

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"
