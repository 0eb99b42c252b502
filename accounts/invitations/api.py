"""Invitations in the admin API."""

from typing import Any

from django.core.exceptions import ValidationError
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts.api.base import AdminView, Input, Text
from accounts.api.fields import Time, shown_once
from accounts.invitations import lists, plans, sending
from accounts.models import Invitation, Team
from accounts.roles import Role
from llmflow.core.links import absolute


class People(Text):
    """A list as it was pasted or saved, or a JSON list with an address or a login in each item."""

    def to_internal_value(self, data: Any) -> Any:
        is_list = isinstance(data, list) and all(isinstance(item, str) for item in data)
        return super().to_internal_value("\n".join(data) if is_list else data)


class NewInvitations(Input):
    people = People(trim_whitespace=False)
    role = serializers.ChoiceField([Role.MEMBER, Role.VIEWER, Role.TEAM_ADMIN], default=Role.MEMBER.value)
    ends_at = Time(default=None, allow_null=True)
    renew = serializers.BooleanField(default=False)
    preview = serializers.BooleanField(default=False)
    plan = Text(default=None, help_text="From a preview. Nothing is done unless the plan is still that.")


class StepOutput(serializers.Serializer[Any]):
    line = serializers.IntegerField()
    text = serializers.CharField()
    name = serializers.CharField(allow_null=True)
    outcome = serializers.ChoiceField(plans.Outcome.values)
    user = serializers.CharField(allow_null=True)
    reason = serializers.CharField(allow_null=True)
    link = serializers.CharField(allow_null=True)


class PlanOutput(serializers.Serializer[Any]):
    plan = serializers.CharField()
    people = StepOutput(many=True)


class Renewal(Input):
    mail = serializers.BooleanField(default=True)


class LinkOutput(serializers.Serializer[Any]):
    link = serializers.CharField(allow_null=True)


class InvitationOutput(serializers.ModelSerializer[Invitation]):
    team = serializers.CharField(source="team.name")
    invited_by = serializers.CharField(source="invited_by.name", allow_null=True)
    state = serializers.SerializerMethodField()

    class Meta:
        model = Invitation
        exclude = ["secret_hash", "is_mailed"]

    def get_state(self, invitation: Invitation) -> str:
        return str(self.context["states"][invitation.pk][0])


class InvitationList(AdminView):
    @extend_schema(responses=InvitationOutput(many=True))
    def get(self, request: Request, team: str) -> Response:
        found = get_object_or_404(Team.objects.readable_by(self.actor), name=team)
        self.query(Input)
        rows = found.invitations.select_related("team__org", "invited_by").order_by("address")
        page = list(self.paginate_queryset(rows) or ())
        output = InvitationOutput(page, many=True, context={"states": sending.states_of(page)})
        return self.get_paginated_response(output.data)

    @extend_schema(request=NewInvitations, responses={200: PlanOutput, 201: PlanOutput})
    def post(self, request: Request, team: str) -> Response:
        found = get_object_or_404(Team, name=team)
        fields = self.read(NewInvitations)
        terms = plans.Terms(found, str(fields["role"]), fields["ends_at"], fields["renew"])
        try:
            entries = lists.read_list(fields["people"])
        except ValidationError as error:
            raise ValidationError({"people": error}) from None
        if fields["preview"]:
            result = sending.Result(plans.plan(self.actor, entries, terms), {})
        else:
            result = sending.bring_in(self.actor, entries, terms, fields["plan"])
        people = [_output_of(step, result.links.get(step.address)) for step in result.steps]
        body = {"plan": plans.digest_of(result.steps, terms), "people": people}
        return shown_once(body, 200 if fields["preview"] else 201)


class InvitationView(AdminView):
    def invitation(self, invitation_id: str) -> Invitation:
        return get_object_or_404(Invitation, pk=invitation_id)


class InvitationDetail(InvitationView):
    def delete(self, request: Request, invitation_id: str) -> Response:
        sending.withdraw(self.actor, self.invitation(invitation_id))
        return Response(status=204)


class InvitationRenew(InvitationView):
    @extend_schema(request=Renewal, responses=LinkOutput)
    def post(self, request: Request, invitation_id: str) -> Response:
        path = sending.renew(self.actor, self.invitation(invitation_id), by_mail=self.read(Renewal)["mail"])
        return shown_once({"link": path and absolute(path)}, 200)


def _output_of(step: plans.Step, path: str | None) -> dict[str, Any]:
    return {
        "line": step.entry.line,
        "text": step.entry.source,
        "name": step.entry.name or None,
        "outcome": step.outcome.value,
        "user": step.user and step.user.name,
        "reason": step.reason or None,
        "link": path and absolute(path),
    }
