from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts.api.base import AdminView, Input, Text
from accounts.models import AuditEntry, Names, User
from accounts.models.audit import concerning_orgs


class AuditFilter(Input):
    actor = Text(required=False, allow_blank=True)
    action = Text(required=False, allow_blank=True)
    target = Text(required=False, allow_blank=True)
    org = Text(required=False, allow_blank=True)
    team = Text(required=False, allow_blank=True)


class AuditOutput(serializers.ModelSerializer[AuditEntry]):
    # A person may be called "operator" too.
    by_person = serializers.SerializerMethodField()

    class Meta:
        model = AuditEntry
        exclude = ["actor_id"]

    def get_by_person(self, entry: AuditEntry) -> bool:
        return entry.actor_id is not None


class AuditList(AdminView):
    @extend_schema(parameters=[AuditFilter], responses=AuditOutput(many=True))
    def get(self, request: Request) -> Response:
        visible = AuditEntry.objects.visible_to(self.actor)
        where, names = self.query(AuditFilter), Names.load()
        if org := where.pop("org", None):
            visible = visible.filter(concerning_orgs(names.every("org", org)))
        if team := where.pop("team", None):
            visible = visible.filter(team__in=names.every("team", team))
        for column in where.keys() & {"actor", "target"}:
            name = where.pop(column)
            where[f"{column}__in"] = [name, *User.objects.named(name).values_list("name", flat=True)]
        page = self.paginate_queryset(visible.filter(**where).order_by("-number"))
        return self.get_paginated_response(AuditOutput(page, many=True).data)
