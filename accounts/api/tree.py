"""Organisations, teams and projects."""

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts import rights
from accounts.api.base import AdminView, Input, Text
from accounts.api.fields import Named, referred_to
from accounts.models import Organisation, Team
from accounts.models.tree import Account
from accounts.services import tree
from llmflow.core import config


class NewTeam(Named):
    org = Text()


class TeamFilter(Input):
    org = Text(required=False, allow_blank=True, source="org__name")


class AccountOutput(serializers.Serializer[Account]):
    name = serializers.CharField()
    disabled = serializers.BooleanField()
    created_at = serializers.DateTimeField()
    disabled_at = serializers.DateTimeField(allow_null=True)


class OrgOutput(AccountOutput):
    share = serializers.SerializerMethodField()

    def get_share(self, org: Organisation) -> float:
        declared = config.current().orgs.get(org.name)
        return float(declared.share) if declared else 0.0


class TeamOutput(AccountOutput):
    org = serializers.CharField(source="org.name")


class ProjectOutput(AccountOutput):
    team = serializers.CharField(source="team.name")


class OrgList(AdminView):
    @extend_schema(responses=OrgOutput(many=True))
    def get(self, request: Request) -> Response:
        return self.listing(Organisation.objects.visible_to(self.actor).order_by("name"), OrgOutput)

    @extend_schema(request=Named, responses={201: OrgOutput})
    def post(self, request: Request) -> Response:
        return Response(OrgOutput(tree.create_org(self.actor, **self.read(Named))).data, 201)


class OrgDetail(AdminView):
    def delete(self, request: Request, name: str) -> Response:
        tree.disable_org(self.actor, get_object_or_404(Organisation, name=name))
        return Response(status=204)


class TeamList(AdminView):
    @extend_schema(parameters=[TeamFilter], responses=TeamOutput(many=True))
    def get(self, request: Request) -> Response:
        visible = Team.objects.visible_to(self.actor)
        return self.listing(visible.select_related("org").order_by("name"), TeamOutput, TeamFilter)

    @extend_schema(request=NewTeam, responses={201: TeamOutput})
    def post(self, request: Request) -> Response:
        fields = self.read(NewTeam)
        org = referred_to(Organisation.objects.filter(name=fields["org"]), "org", "organisation")
        return Response(TeamOutput(tree.create_team(self.actor, org, fields["name"])).data, 201)


class TeamDetail(AdminView):
    def delete(self, request: Request, name: str) -> Response:
        tree.disable_team(self.actor, get_object_or_404(Team, name=name))
        return Response(status=204)


class ProjectList(AdminView):
    @extend_schema(responses=ProjectOutput(many=True))
    def get(self, request: Request, team: str) -> Response:
        found = get_object_or_404(Team.objects.visible_to(self.actor), name=team)
        return self.listing(found.projects.order_by("name"), ProjectOutput)

    @extend_schema(request=Named, responses={201: ProjectOutput})
    def post(self, request: Request, team: str) -> Response:
        project = tree.create_project(self.actor, get_object_or_404(Team, name=team), **self.read(Named))
        return Response(ProjectOutput(project).data, 201)


class ProjectDetail(AdminView):
    def delete(self, request: Request, team: str, name: str) -> Response:
        found = get_object_or_404(Team, name=team)
        # The right is checked before the project is looked up, or an outsider could learn which exist.
        rights.require(rights.may_configure_team(self.actor, found), f"disable projects of {found}")
        tree.disable_project(self.actor, get_object_or_404(found.projects, name=name))
        return Response(status=204)
