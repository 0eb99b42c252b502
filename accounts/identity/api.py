"""Admin API routes for the current session, a person's identities, and restoring a synthetic key."""

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts import rights
from accounts.api.base import AdminView, Input, Text
from accounts.api.keys import KeyOutput
from accounts.api.people import roles_of
from accounts.identity import linking, sessions, synthetic_keys
from accounts.identity.authentication import SessionAuthentication
from accounts.identity.models import Identity
from accounts.models import Key, User
from llmflow.core import config


class BrowserView(AdminView):
    """A route for signed-in browsers only, and so left out of the OpenAPI schema."""

    authentication_classes = [SessionAuthentication]
    schema = None


class CurrentSession(BrowserView):
    def get(self, request: Request) -> Response:
        if not (who := sessions.current(request._request)):
            raise exceptions.NotAuthenticated
        session = {
            "user": who.actor.name,
            "roles": roles_of(who.actor),
            "method": who.method,
            "expires_at": who.expires_at,
            "csrf_token": who.csrf_token,
        }
        return Response(session, headers={"Cache-Control": "no-store"})


class Logout(BrowserView):
    def post(self, request: Request) -> Response:
        response = Response()
        response.data = {"end_session_url": sessions.sign_out(request._request, response)}
        return response


class NewIdentity(Input):
    issuer = Text()
    subject = Text(max_length=linking.MAX_SUBJECT_LENGTH)

    def validate_issuer(self, issuer: str) -> str:
        """An identity with a mistyped issuer would never match a sign-in, and so would protect nobody."""
        active = config.current()
        if issuer not in [block.issuer for block in (active.sso, active.jwt) if block]:
            raise serializers.ValidationError("Give the issuer of the sso or the jwt block, exactly.")
        return issuer


class IdentityOutput(serializers.ModelSerializer[Identity]):
    class Meta:
        model = Identity
        fields = ["issuer", "subject", "created_at"]


class IdentityList(AdminView):
    @extend_schema(responses=IdentityOutput(many=True))
    def get(self, request: Request, name: str) -> Response:
        user = get_object_or_404(User.objects.visible_to(self.actor).named(name))
        rights.require(rights.may_list_credentials(self.actor, user), "list someone else's identities")
        return self.listing(user.identities.order_by("created_at"), IdentityOutput)

    @extend_schema(request=NewIdentity, responses=IdentityOutput)
    def put(self, request: Request, name: str) -> Response:
        rights.require(rights.may_manage_users(self.actor), "link users")
        user = get_object_or_404(User.objects.named(name))
        return Response(IdentityOutput(linking.link(self.actor, user, **self.read(NewIdentity))).data)

    def delete(self, request: Request, name: str) -> Response:
        linking.unlink(self.actor, get_object_or_404(User.objects.named(name)))
        return Response(status=204)


class KeyRestore(AdminView):
    @extend_schema(request=None, responses=KeyOutput)
    def post(self, request: Request, key_id: str) -> Response:
        key = get_object_or_404(Key, pk=key_id)
        synthetic_keys.restore_key(self.actor, key)
        return Response(KeyOutput(key).data)
