from django.shortcuts import get_object_or_404
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts.api.base import AdminView, Count, Input, Text
from accounts.models import Key, Team
from accounts.services import keys


class NewKey(Input):
    team = Text()
    project = Text(required=False, allow_blank=True, allow_null=True)
    name = Text(required=False, allow_blank=True)
    rpm = Count(required=False, allow_null=True)
    tpm = Count(required=False, allow_null=True)
    max_inflight = Count(required=False, allow_null=True)


class KeyOutput(serializers.ModelSerializer[Key]):
    org = serializers.CharField(source="team.org.name")
    team = serializers.CharField(source="team.name")
    project = serializers.CharField(source="project.name", allow_null=True)
    owner = serializers.CharField(source="owner.name", allow_null=True)

    class Meta:
        model = Key
        fields = "id name org team project owner rpm tpm max_inflight created_at revoked_at".split()  # noqa: SIM905


class KeyList(AdminView):
    def get(self, request: Request) -> Response:
        visible = Key.objects.visible_to(self.actor).select_related("team__org", "project", "owner")
        if team := request.query_params.get("team"):
            visible = visible.filter(team__name=team)
        return self.listing(visible.order_by("created_at"), KeyOutput)

    def post(self, request: Request) -> Response:
        fields = self.read(NewKey)
        if not (team := Team.objects.filter(name=fields.pop("team")).first()):
            raise serializers.ValidationError({"team": "There is no such team."})
        project = None
        if (name := fields.pop("project", None)) and not (project := team.projects.filter(name=name).first()):
            raise serializers.ValidationError({"project": f"{team} has no such project."})
        key, secret = keys.create_key(self.actor, team=team, project=project, **fields)
        return Response({**KeyOutput(key).data, "key": secret}, 201, headers={"Cache-Control": "no-store"})


class KeyDetail(AdminView):
    def delete(self, request: Request, key_id: str) -> Response:
        keys.revoke_key(self.actor, get_object_or_404(Key.objects.visible_to(self.actor), pk=key_id))
        return Response(status=204)
