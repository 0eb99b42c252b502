"""The admin API's routes for offboarding and erasing a person, and for what is held about them."""

from typing import Any

from django.http import StreamingHttpResponse
from django.shortcuts import get_object_or_404
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts import rights
from accounts.actor import Actor
from accounts.api.base import AdminView, Input
from accounts.api.keys import KeyOutput
from accounts.api.people import RoleOnScope, RoleOutput
from accounts.models import Erasure, Organisation, User
from accounts.services import offboarding, people
from llmflow.leavers import download, erasure, returning

MAX_LISTED = 1000


class OffboardingOutput(serializers.Serializer[Any]):
    offboarded_at = serializers.DateTimeField(allow_null=True)
    roles = RoleOutput(many=True)
    group_roles = RoleOnScope(many=True)
    keys = KeyOutput(many=True)
    invitations = serializers.ListField(child=serializers.CharField())
    known_keys = KeyOutput(many=True)
    truncated = serializers.BooleanField()


class Offboard(AdminView):
    @extend_schema(responses=OffboardingOutput)
    def get(self, request: Request, org: str, name: str) -> Response:
        return Response(_preview(*_person_in(self.actor, org, name)))

    @extend_schema(request=None, responses=OffboardingOutput)
    def post(self, request: Request, org: str, name: str) -> Response:
        user, left = _person_in(self.actor, org, name)
        self.read(Input)
        ended = _preview(user, left)
        offboarding.offboard(self.actor, user, left)
        return Response(ended | {"offboarded_at": _preview(user, left)["offboarded_at"]})


class Readmit(AdminView):
    @extend_schema(request=None, responses={204: None})
    def post(self, request: Request, org: str, name: str) -> Response:
        found = _person_in(self.actor, org, name)
        self.read(Input)
        returning.readmit(self.actor, *found)
        return Response(status=204)


class ErasureOutput(serializers.Serializer[Any]):
    name = serializers.CharField()
    erased_at = serializers.DateTimeField(allow_null=True)
    finished_at = serializers.DateTimeField(allow_null=True)
    namesakes = serializers.ListField(child=serializers.CharField())


class Erase(AdminView):
    @extend_schema(responses=ErasureOutput)
    def get(self, request: Request, name: str) -> Response:
        user = self._person(name)
        return Response(_erasure_of(user, erasure.namesakes(user)))

    @extend_schema(request=None, responses=ErasureOutput)
    def post(self, request: Request, name: str) -> Response:
        user = self._person(name)
        self.read(Input)
        people.check_is_meant("user", user, name)
        left = erasure.namesakes(user)
        erasure.erase(self.actor, user)
        return Response(_erasure_of(user, left))

    def _person(self, name: str) -> User:
        rights.require(rights.may_manage_users(self.actor), "erase people")
        return get_object_or_404(User.objects.named(name))


class PersonalData(AdminView):
    @extend_schema(responses=OpenApiTypes.OBJECT)
    def get(self, request: Request, name: str) -> StreamingHttpResponse:
        self.query(Input)
        user = get_object_or_404(User.objects.visible_to(self.actor).named(name))
        return download.download(request._request, self.actor, user)


def _erasure_of(user: User, namesakes: list[str]) -> dict[str, Any]:
    at, finished_at = Erasure.objects.filter(user=user).values_list("at", "finished_at").first() or (
        None,
        None,
    )
    state = {"name": user.name, "erased_at": at, "finished_at": finished_at, "namesakes": namesakes}
    return dict(ErasureOutput(state).data)


def _person_in(actor: Actor, org_name: str, name: str) -> tuple[User, Organisation]:
    org = get_object_or_404(Organisation, name=org_name)
    rights.require(rights.may_offboard(actor, org), f"offboard or readmit people of {org}")
    return get_object_or_404(User.objects.visible_to(actor).named(name)), org


def _preview(user: User, org: Organisation) -> dict[str, Any]:
    ties = offboarding.ties_of(user, org)
    related = ("team__org", "project", "owner")
    listed = {
        "roles": ties.stored_roles.select_related("org", "team"),
        "keys": (ties.keys | ties.synthetic_keys).select_related(*related),
        "invitations": ties.invitations.values_list("pk", flat=True),
        "known_keys": ties.known_keys.select_related(*related),
    }
    rows = {name: list(found.order_by("pk")[: MAX_LISTED + 1]) for name, found in listed.items()}
    preview = {
        "offboarded_at": user.offboardings.in_force().filter(org=org).values_list("at", flat=True).first(),
        "group_roles": [
            {"role": held.role, "org": held.org or None, "team": held.team or None}
            for held in ties.group_roles
        ],
        "truncated": any(len(found) > MAX_LISTED for found in rows.values()),
        **{name: found[:MAX_LISTED] for name, found in rows.items()},
    }
    return dict(OffboardingOutput(preview).data)
