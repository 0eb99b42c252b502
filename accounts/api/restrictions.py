"""Allowlists, and a team's models and members' limits."""

from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts.api.base import AdminView, Count, Input, Text
from accounts.api.fields import referred_to
from accounts.models import Key, Organisation, Team
from accounts.services import restrictions

# What may have an allowlist, and the column that names it.
HOLDERS: dict[str, tuple[Any, str]] = {
    "org": (Organisation, "name"),
    "team": (Team, "name"),
    "key": (Key, "id"),
}


class Allowlist(Input):
    kind = serializers.ChoiceField(list(HOLDERS))
    name = Text()
    cidrs = serializers.ListField(child=Text())


class Models(Input):
    models = serializers.ListField(child=Text())


class MemberLimits(Input):
    rpm = Count(required=False, allow_null=True)
    tpm = Count(required=False, allow_null=True)
    max_inflight = Count(required=False, allow_null=True)
    max_keys = Count(required=False, allow_null=True)


class AllowlistList(AdminView):
    @extend_schema(responses=Allowlist(many=True))
    def get(self, request: Request) -> Response:
        """Always one page."""
        readable: dict[str, QuerySet[Any]] = {
            "org": Organisation.objects.readable_by(self.actor),
            "team": Team.objects.readable_by(self.actor),
            "key": Key.objects.visible_to(self.actor).filter(revoked_at=None),
        }
        rows = [
            {"kind": kind, "name": name, "cidrs": cidrs}
            for kind, (_, column) in HOLDERS.items()
            for name, cidrs in readable[kind]
            .exclude(allowlist=[])
            .order_by(column)
            .values_list(column, "allowlist")
        ]
        return Response({"data": rows, "next": None})

    @extend_schema(request=Allowlist, responses=Allowlist)
    def put(self, request: Request) -> Response:
        fields = self.read(Allowlist)
        model, column = HOLDERS[fields["kind"]]
        holder = referred_to(model.objects.filter(**{column: fields["name"]}), "name", fields["kind"])
        restrictions.set_allowlist(self.actor, holder, fields["cidrs"])
        return Response({**fields, "cidrs": holder.allowlist})


class TeamModels(AdminView):
    @extend_schema(responses=Models)
    def get(self, request: Request, team: str) -> Response:
        found = get_object_or_404(Team.objects.visible_to(self.actor), name=team)
        return Response({"models": found.allowed_models})

    @extend_schema(request=Models, responses=Models)
    def put(self, request: Request, team: str) -> Response:
        found = get_object_or_404(Team, name=team)
        restrictions.set_models(self.actor, found, self.read(Models)["models"])
        return Response({"models": found.allowed_models})


class TeamMemberLimits(AdminView):
    @extend_schema(responses=MemberLimits)
    def get(self, request: Request, team: str) -> Response:
        found = get_object_or_404(Team.objects.visible_to(self.actor), name=team)
        return Response(MemberLimits(found.member_limits).data)

    @extend_schema(request=MemberLimits, responses=MemberLimits)
    def put(self, request: Request, team: str) -> Response:
        found = get_object_or_404(Team, name=team)
        restrictions.set_member_limits(self.actor, found, **self.read(MemberLimits))
        return Response(MemberLimits(found.member_limits).data)
