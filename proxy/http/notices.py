"""/admin/notices: notices of maintenance."""

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts import rights
from accounts.api.base import AdminView, Input, Text
from accounts.api.fields import Time
from accounts.models import Names
from proxy.models import Notice
from proxy.notices import services


class NewNotice(Input):
    text = Text()
    ends_at = Time()
    starts_at = Time(default=None, allow_null=True, help_text="By default, now.")
    model = Text(default=None, allow_null=True, help_text="By default, it is about the whole gateway.")


class NoticeOutput(serializers.ModelSerializer[Notice]):
    model = serializers.SerializerMethodField()

    class Meta:
        model = Notice
        fields = ["id", "text", "model", "starts_at", "ends_at"]

    def get_model(self, notice: Notice) -> str | None:
        return Names.load().current("model", notice.model) if notice.model else None


class NoticeList(AdminView):
    @extend_schema(summary="List the notices that have not ended", responses=NoticeOutput(many=True))
    def get(self, request: Request) -> Response:
        rights.require(
            self.actor.sees_everything, "list all notices; GET /v1/models has those of your models"
        )
        return self.listing(Notice.objects.standing(), NoticeOutput)

    @extend_schema(summary="Set a notice of maintenance", request=NewNotice, responses={201: NoticeOutput})
    def post(self, request: Request) -> Response:
        return Response(NoticeOutput(services.set_notice(self.actor, **self.read(NewNotice))).data, 201)


class NoticeDetail(AdminView):
    @extend_schema(summary="Remove a notice", responses={204: None})
    def delete(self, request: Request, notice_id: int) -> Response:
        services.remove_notice(self.actor, get_object_or_404(Notice, pk=notice_id))
        return Response(status=204)
