from datetime import timedelta
from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts import rights
from accounts.actor import Actor
from accounts.api.base import AdminView, Count, Input, Text
from accounts.api.fields import Duration, Time, referred_to, shown_once
from accounts.models import Key, Team, User
from accounts.models.keys import Reach
from accounts.services import front_ends, keys, people, restrictions, rotation, suspension
from accounts.services.base import locked_transaction

KEYS = Key.objects.select_related("team__org", "project", "owner", "rotation", "secret_given_to")
REACHES = [reach.name.lower() for reach in Reach]


class KeyFilter(Input):
    org = Text(required=False, allow_blank=True, source="team__org__name")
    team = Text(required=False, allow_blank=True, source="team__name")
    owner = Text(required=False, allow_blank=True, source="owner__in")

    def validate_owner(self, name: str) -> QuerySet[User]:
        return User.objects.named(name)


class KeyChanges(Input):
    name = Text(required=False, allow_blank=True)
    rpm = Count(required=False, allow_null=True)
    tpm = Count(required=False, allow_null=True)
    max_inflight = Count(required=False, allow_null=True)
    tags = serializers.ListField(child=Text(), required=False)
    models = serializers.ListField(child=Text(), required=False)
    expires_at = Time(required=False, allow_null=True)
    acts_for_users = serializers.BooleanField(required=False)
    acts_within = serializers.ChoiceField(REACHES, required=False, allow_null=True)

    def validate(self, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("acts_within") and not fields.get("acts_for_users"):
            raise serializers.ValidationError({"acts_within": 'Send "acts_for_users": true with it.'})
        return fields


class NewKey(KeyChanges):
    team = Text()
    project = Text(required=False, allow_blank=True, allow_null=True)
    owner = Text(required=False, allow_blank=True, allow_null=True)


class Rotation(Input):
    grace_period = Duration(required=False)
    end_earlier_grace = serializers.BooleanField(required=False)


class Suspension(Input):
    note = Text(required=False, allow_blank=True, max_length=200)


class RotatedKey(serializers.Serializer[Key]):
    id = serializers.CharField()
    key = serializers.CharField(required=False)
    previous_expires_at = serializers.DateTimeField()


class SigningSecret(serializers.Serializer[Key]):
    signing_secret = serializers.CharField()


class Schedule(Input):
    every = Duration()
    grace_period = Duration(required=False)
    target = Text(required=False, allow_blank=True)


class ScheduleOutput(Schedule):
    due_at = serializers.DateTimeField()
    failure = serializers.CharField()


class KeyOutput(serializers.ModelSerializer[Key]):
    org = serializers.CharField(source="team.org.name")
    team = serializers.CharField(source="team.name")
    project = serializers.CharField(source="project.name", allow_null=True)
    owner = serializers.CharField(source="owner.name", allow_null=True)
    models = serializers.ListField(child=serializers.CharField(), source="allowed_models")
    rotation = ScheduleOutput(allow_null=True)
    secret_given_to = serializers.CharField(source="secret_given_to.name", allow_null=True)
    suspended_for = serializers.CharField(allow_null=True)
    acts_for_users = serializers.BooleanField()
    acts_within = serializers.ChoiceField(REACHES, allow_null=True)
    has_signing_secret = serializers.BooleanField()

    class Meta:
        model = Key
        exclude = [
            "secret_hash",
            "previous_secret_hash",
            "next_secret_hash",
            "granted_limits",
            "bounds",
            "allowlist",
            "allowed_models",
            "previous_secret_given_to",
            "secret_shared_with",
            "previous_secret_shared_with",
            "suspended_by",
            "required_access",
            "role_problem",
            "marked_reach",
            "marked_in",
            "marked_at",
            "signing_seed",
        ]


class CreatedKey(KeyOutput):
    key = serializers.CharField(required=False)


class KeyList(AdminView):
    @extend_schema(parameters=[KeyFilter], responses=KeyOutput(many=True))
    def get(self, request: Request) -> Response:
        visible = KEYS.visible_to(self.actor)
        return self.listing(visible.order_by("created_at"), KeyOutput, KeyFilter)

    @extend_schema(request=NewKey, responses={201: CreatedKey})
    def post(self, request: Request) -> Response:
        fields = self.read(NewKey)
        team = referred_to(Team.objects.filter(name=fields.pop("team")), "team", "team")
        # The right is checked before the project is looked up, or an outsider could learn which exist.
        rights.require(rights.may_create_key(self.actor, team), f"create keys for {team}")
        project = owner = None
        if name := fields.pop("project", None):
            project = referred_to(team.projects.filter(name=name), "project", f"project in {team}")
        if name := fields.pop("owner", None):
            owner = referred_to(User.objects.named(name), "owner", "person")
            if User.objects.visible_to(self.actor).contains(owner):
                people.check_is_meant("owner", owner, name)
        mark, models = _take_mark(fields), fields.pop("models", None)
        with locked_transaction():
            key, secret = keys.create_key(self.actor, team=team, project=project, owner=owner, **fields)
            if models:
                restrictions.set_models(self.actor, key, models)
            _set_mark(self.actor, key, *mark)
        return shown_once({**KeyOutput(key).data, "key": secret})


class KnownKeyList(AdminView):
    """The keys, other than their own, for which a person was given a secret that still works."""

    @extend_schema(responses=KeyOutput(many=True))
    def get(self, request: Request, name: str) -> Response:
        # A team's admin no longer sees someone who has left, so an unknown name must look the same.
        user, visible = User.objects.named(name).first(), KEYS.visible_to(self.actor)
        known = visible.known_to(user) if user else visible.none()
        if not known.exists():
            get_object_or_404(User.objects.visible_to(self.actor).named(name))
        return self.listing(known.order_by("created_at"), KeyOutput)


class KeyDetail(AdminView):
    @extend_schema(responses=KeyOutput)
    def get(self, request: Request, key_id: str) -> Response:
        return Response(KeyOutput(get_object_or_404(KEYS.visible_to(self.actor), pk=key_id)).data)

    @extend_schema(request=KeyChanges, responses=KeyOutput)
    def patch(self, request: Request, key_id: str) -> Response:
        key = get_object_or_404(Key, pk=key_id)
        mark = _take_mark(fields := self.read(KeyChanges))
        models = fields.pop("models", None)
        with locked_transaction():
            keys.edit_key(self.actor, key, **fields)
            if models not in (None, key.allowed_models):
                restrictions.set_models(self.actor, key, models)
            _set_mark(self.actor, key, *mark)
        return Response(KeyOutput(key).data)

    def delete(self, request: Request, key_id: str) -> Response:
        keys.revoke_key(self.actor, get_object_or_404(Key, pk=key_id))
        return Response(status=204)


class KeyRotate(AdminView):
    @extend_schema(request=Rotation, responses=RotatedKey)
    def post(self, request: Request, key_id: str) -> Response:
        key = get_object_or_404(Key, pk=key_id)
        secret = rotation.rotate_key(self.actor, key, **self.read(Rotation))
        return shown_once({**RotatedKey(key).data, "key": secret}, 200)


class KeySigningSecret(AdminView):
    """The secret with which a front end signs for its people."""

    @extend_schema(request=None, responses={201: SigningSecret})
    def post(self, request: Request, key_id: str) -> Response:
        key = get_object_or_404(Key, pk=key_id)
        self.read(Input)
        return shown_once({"signing_secret": front_ends.new_signing_secret(self.actor, key)})

    def delete(self, request: Request, key_id: str) -> Response:
        front_ends.remove_signing_secret(self.actor, get_object_or_404(Key, pk=key_id))
        return Response(status=204)


class KeySuspend(AdminView):
    @extend_schema(request=Suspension, responses=KeyOutput)
    def post(self, request: Request, key_id: str) -> Response:
        key = get_object_or_404(Key, pk=key_id)
        suspension.suspend_key(self.actor, key, **self.read(Suspension))
        return Response(KeyOutput(key).data)


class KeyResume(AdminView):
    @extend_schema(request=None, responses=KeyOutput)
    def post(self, request: Request, key_id: str) -> Response:
        key = get_object_or_404(Key, pk=key_id)
        self.read(Input)
        suspension.resume_key(self.actor, key)
        return Response(KeyOutput(key).data)


class KeySchedule(AdminView):
    @extend_schema(request=Schedule, responses=KeyOutput)
    def put(self, request: Request, key_id: str) -> Response:
        key = get_object_or_404(Key, pk=key_id)
        fields = {"grace_period": timedelta(), "target": "", **self.read(Schedule)}
        if fields["every"]:
            rotation.schedule_rotation(self.actor, key, **fields)
        else:
            rotation.clear_schedule(self.actor, key)
        return Response(KeyOutput(KEYS.get(pk=key_id)).data)


def _take_mark(fields: dict[str, Any]) -> tuple[bool | None, str | None]:
    return fields.pop("acts_for_users", None), fields.pop("acts_within", None)


def _set_mark(actor: Actor, key: Key, acts_for_users: bool | None, within: str | None) -> None:
    if acts_for_users:
        front_ends.mark(actor, key, Reach[within.upper()] if within else None)
    elif acts_for_users is not None:
        front_ends.unmark(actor, key)
