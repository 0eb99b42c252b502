"""Allowlists, and a team's models and members' limits."""

from collections.abc import Iterator
from itertools import dropwhile, islice
from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from accounts.api.base import AdminView, Count, Input, Text
from accounts.api.fields import referred_to
from accounts.api.keys import KEYS, KeyOutput
from accounts.api.pagination import BAD_CURSOR, Pagination, url_of
from accounts.models import Key, Organisation, Team
from accounts.services import restrictions

# For each kind of object with an allowlist: its model, and the column that identifies it.
ALLOWLIST_KINDS: dict[str, tuple[Any, str]] = {
    "org": (Organisation, "name"),
    "team": (Team, "name"),
    "key": (Key, "id"),
}


class Allowlist(Input):
    kind = serializers.ChoiceField(list(ALLOWLIST_KINDS))
    name = Text()
    cidrs = serializers.ListField(child=Text())


class AllowlistCursor(Input):
    cursor = serializers.RegexField(
        f"^({'|'.join(ALLOWLIST_KINDS)}):", required=False, error_messages={"invalid": BAD_CURSOR}
    )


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
        size = Pagination().get_page_size(request) or Pagination.page_size
        cursor = self.query(AllowlistCursor).get("cursor", "org:")
        rows = list(islice(self._after(cursor, size + 1), size + 1))
        page, next_url = rows[:size], None
        if len(rows) > size:
            next_url = replace_query_param(url_of(request), "cursor", "{kind}:{name}".format(**page[-1]))
        return Response({"data": page, "next": next_url})

    def _after(self, cursor: str, most: int) -> Iterator[dict[str, Any]]:
        """The allowlists that follow the cursor. They are in three tables, so DRF cannot page them."""
        readable: dict[str, QuerySet[Any]] = {
            "org": Organisation.objects.readable_by(self.actor),
            "team": Team.objects.readable_by(self.actor),
            "key": Key.objects.visible_to(self.actor).filter(revoked_at=None),
        }
        first, _, last_name = cursor.partition(":")
        for kind in dropwhile(first.__ne__, ALLOWLIST_KINDS):
            column = ALLOWLIST_KINDS[kind][1]
            later = readable[kind].filter(**{f"{column}__gt": last_name if kind == first else ""})
            for name, cidrs in (
                later.exclude(allowlist=[]).order_by(column).values_list(column, "allowlist")[:most]
            ):
                yield {"kind": kind, "name": name, "cidrs": cidrs}

    @extend_schema(request=Allowlist, responses=Allowlist)
    def put(self, request: Request) -> Response:
        fields = self.read(Allowlist)
        model, column = ALLOWLIST_KINDS[fields["kind"]]
        target = referred_to(model.objects.filter(**{column: fields["name"]}), "name", fields["kind"])
        restrictions.set_allowlist(self.actor, target, fields["cidrs"])
        return Response({**fields, "cidrs": target.allowlist})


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


class MemberLimitExceptions(AdminView):
    """The keys that an admin has allowed to exceed the members' limits."""

    @extend_schema(responses=KeyOutput(many=True))
    def get(self, request: Request, team: str) -> Response:
        found = get_object_or_404(Team.objects.visible_to(self.actor), name=team)
        keys = KEYS.visible_to(self.actor).filter(pk__in=restrictions.exceptions(found))
        return self.listing(keys.order_by("created_at"), KeyOutput)

    def delete(self, request: Request, team: str) -> Response:
        restrictions.end_exceptions(self.actor, get_object_or_404(Team, name=team))
        return Response(status=204)
