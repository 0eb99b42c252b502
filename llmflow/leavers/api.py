"""The admin API's routes for offboarding and erasing a person, and for what is held about them."""

from typing import Any

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts import rights
from accounts.actor import Actor
from accounts.api.base import AdminView, Input
from accounts.api.keys import KeyOutput
from accounts.api.people import RoleOnScope, RoleOutput
from accounts.models import Organisation, User
from accounts.services import offboarding
from llmflow.leavers import returning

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
