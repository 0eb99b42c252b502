"""Users, their admin tokens and their roles."""

from typing import Any

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts import rights
from accounts.actor import Actor
from accounts.api.base import AdminView, Input, Text
from accounts.api.fields import Named, Time, referred_to, shown_once
from accounts.models import AdminToken, Organisation, RoleBinding, Team, User
from accounts.roles import Role
from accounts.services import people, roles, tokens


class UserOutput(serializers.ModelSerializer[User]):
    disabled = serializers.BooleanField()

    class Meta:
        model = User
        fields = ["name", "disabled", "created_at", "disabled_at", "deactivated_at"]


class NewToken(Input):
    name = Text(required=False, allow_blank=True)
    expires_at = Time(required=False, allow_null=True)


class TokenOutput(serializers.ModelSerializer[AdminToken]):
    created_by = serializers.CharField(source="created_by.name", allow_null=True)
    suspended = serializers.SerializerMethodField()

    class Meta:
        model = AdminToken
        exclude = ["secret_hash", "user", "shared_with"]

    def get_suspended(self, token: AdminToken) -> bool:
        return not token.revoked_at and tokens.is_suspended(token)


class CreatedToken(TokenOutput):
    token = serializers.CharField(required=False)


class RoleOnScope(Input):
    role = serializers.ChoiceField(Role.values)
    org = Text(required=False, allow_blank=True, allow_null=True)
    team = Text(required=False, allow_blank=True, allow_null=True)


class NewRole(RoleOnScope):
    ends_at = Time(required=False, allow_null=True)


class RoleOutput(serializers.ModelSerializer[RoleBinding]):
    org = serializers.CharField(source="org.name", allow_null=True)
    team = serializers.CharField(source="team.name", allow_null=True)

    class Meta:
        model = RoleBinding
        fields = ["role", "org", "team", "source", "ends_at"]


class ActorOutput(serializers.Serializer[Any]):
    name = serializers.CharField()
    roles = RoleOnScope(many=True)


class WhoAmI(AdminView):
    @extend_schema(responses=ActorOutput)
    def get(self, request: Request) -> Response:
        return Response({"name": self.actor.name, "roles": roles_of(self.actor)})


class UserList(AdminView):
    @extend_schema(responses=UserOutput(many=True))
    def get(self, request: Request) -> Response:
        return self.listing(User.objects.visible_to(self.actor).order_by("name"), UserOutput)

    @extend_schema(request=Named, responses={201: UserOutput})
    def post(self, request: Request) -> Response:
        return Response(UserOutput(people.create_user(self.actor, **self.read(Named))).data, 201)


class UserDetail(AdminView):
    def delete(self, request: Request, name: str) -> Response:
        people.disable_user(self.actor, _user(name))
        return Response(status=204)


class TokenList(AdminView):
    @extend_schema(responses=TokenOutput(many=True))
    def get(self, request: Request, name: str) -> Response:
        user = get_object_or_404(User.objects.visible_to(self.actor).named(name))
        rights.require(rights.may_list_credentials(self.actor, user), "list someone else's tokens")
        return self.listing(user.tokens.select_related("created_by").order_by("created_at"), TokenOutput)

    @extend_schema(request=NewToken, responses={201: CreatedToken})
    def post(self, request: Request, name: str) -> Response:
        user = _user(name)
        if rights.may_manage_tokens(self.actor, user):
            people.check_is_meant("user", user, name)
        token, secret = tokens.create_token(self.actor, user, **self.read(NewToken))
        return shown_once({**TokenOutput(token).data, "token": secret})


class TokenDetail(AdminView):
    def delete(self, request: Request, name: str, token_id: str) -> Response:
        user = _user(name)
        rights.require(rights.may_manage_tokens(self.actor, user), "revoke someone else's tokens")
        tokens.revoke_token(self.actor, get_object_or_404(user.tokens, pk=token_id))
        return Response(status=204)


class RoleList(AdminView):
    deletes_by_query = True

    @extend_schema(responses=RoleOutput(many=True))
    def get(self, request: Request, name: str) -> Response:
        user = get_object_or_404(User.objects.visible_to(self.actor).named(name))
        visible = RoleBinding.objects.visible_to(self.actor).filter(user=user)
        return self.listing(visible.select_related("org", "team"), RoleOutput)

    @extend_schema(request=NewRole, responses=RoleOutput)
    def put(self, request: Request, name: str) -> Response:
        fields = self.read(NewRole)
        user, scope = _user(name), _scope(fields)
        if rights.may_grant(self.actor, fields["role"], scope):
            people.check_is_meant("user", user, name)
        columns = {"role": fields["role"], "source": roles.MANUAL, **roles.columns_of(scope)}
        if "ends_at" in fields and (binding := user.bindings.in_force().filter(**columns).first()):
            roles.change_role(self.actor, binding, ends_at=fields["ends_at"])
        else:
            binding = roles.grant_role(self.actor, user, fields["role"], scope, ends_at=fields.get("ends_at"))
        return Response(RoleOutput(binding).data)

    @extend_schema(parameters=[RoleOnScope])
    def delete(self, request: Request, name: str) -> Response:
        fields = self.query(RoleOnScope)
        roles.remove_role(self.actor, _user(name), fields["role"], _scope(fields))
        return Response(status=204)


def roles_of(actor: Actor) -> list[dict[str, str | None]]:
    return [
        {"role": role, "org": org or None, "team": team or None} for role, org, team in sorted(actor.roles)
    ]


def _user(name: str) -> User:
    return get_object_or_404(User.objects.named(name))


def _scope(fields: dict[str, Any]) -> Organisation | Team | None:
    org = None
    if name := fields.get("org"):
        org = referred_to(Organisation.objects.filter(name=name), "org", "organisation")
    if name := fields.get("team"):
        teams = org.teams.all() if org else Team.objects.all()
        return referred_to(teams.filter(name=name), "team", f"team in {org}" if org else "team")
    return org
