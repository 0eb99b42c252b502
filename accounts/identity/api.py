"""Admin API routes for the current session, identities, link requests and sign-ins, and restoring a key."""

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts import provider_blocks, rights
from accounts.actor import Actor
from accounts.api.base import AdminView, Input, Text
from accounts.api.keys import KeyOutput
from accounts.api.people import roles_of
from accounts.identity import claims_seen, link_requests, linking, sessions, synthetic_keys
from accounts.identity.authentication import SessionAuthentication
from accounts.identity.models import ClaimsSeen, Identity, LinkRequest
from accounts.identity.subjects import MAX_SUBJECT_LENGTH
from accounts.models import Key, User
from accounts.services import people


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
    subject = Text(max_length=MAX_SUBJECT_LENGTH)

    def validate_issuer(self, issuer: str) -> str:
        """An identity with a mistyped issuer would never match a sign-in, and so would protect nobody."""
        if issuer not in provider_blocks.orgs_by_issuer():
            raise serializers.ValidationError("Give the issuer of an sso or a jwt block, exactly.")
        return issuer


class IdentityOutput(serializers.ModelSerializer[Identity]):
    class Meta:
        model = Identity
        fields = ["issuer", "subject", "address", "created_at"]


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
        people.check_is_meant("user", user, name)
        return Response(IdentityOutput(linking.link(self.actor, user, **self.read(NewIdentity))).data)

    def delete(self, request: Request, name: str) -> Response:
        linking.unlink(self.actor, get_object_or_404(User.objects.named(name)))
        return Response(status=204)


class LinkRequestOutput(serializers.ModelSerializer[LinkRequest]):
    user = serializers.CharField(source="user.name")
    user_identities = IdentityOutput(source="user.identities", many=True)
    addresses = serializers.ListField(child=serializers.CharField())
    org = serializers.CharField(allow_null=True)

    class Meta:
        model = LinkRequest
        fields = ["id", "source", "user", "user_identities", "name", "issuer", "subject", "addresses"]
        fields += ["org", "created_at"]


class LinkRequestList(AdminView):
    @extend_schema(responses=LinkRequestOutput(many=True))
    def get(self, request: Request) -> Response:
        rights.require(self.actor.sees_everything, "see link requests")
        waiting = link_requests.waiting_for(self.actor).prefetch_related("user__identities")
        return self.listing(waiting, LinkRequestOutput)


class LinkRequestConfirm(AdminView):
    @extend_schema(request=None, responses={204: None})
    def post(self, request: Request, code: str) -> Response:
        self.read(Input)
        link_requests.confirm(self.actor, _link_request(self.actor, code))
        return Response(status=204)


class LinkRequestReject(AdminView):
    @extend_schema(request=None, responses={204: None})
    def post(self, request: Request, code: str) -> Response:
        self.read(Input)
        link_requests.reject(self.actor, _link_request(self.actor, code))
        return Response(status=204)


def _link_request(actor: Actor, code: str) -> LinkRequest:
    rights.require(rights.may_manage_users(actor), "link users")
    return get_object_or_404(link_requests.waiting_for(actor), pk=code)


class ClaimsSeenOutput(serializers.ModelSerializer[ClaimsSeen]):
    org = serializers.CharField(allow_null=True)
    user = serializers.CharField(allow_null=True)

    class Meta:
        model = ClaimsSeen
        fields = ["at", "org", "source", "issuer", "subject", "name", "user", "claims", "roles", "refusal"]


class SignInList(AdminView):
    @extend_schema(responses=ClaimsSeenOutput(many=True))
    def get(self, request: Request) -> Response:
        rights.require(claims_seen.may_see_any(self.actor), "see sign-ins")
        return self.listing(claims_seen.visible_to(self.actor), ClaimsSeenOutput)


class KeyRestore(AdminView):
    @extend_schema(request=None, responses=KeyOutput)
    def post(self, request: Request, key_id: str) -> Response:
        self.read(Input)
        key = get_object_or_404(Key, pk=key_id)
        synthetic_keys.restore_key(self.actor, key)
        return Response(KeyOutput(key).data)
