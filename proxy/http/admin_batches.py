"""Batches in the admin API: their progress, and nothing that their owner wrote."""

from datetime import datetime
from decimal import Decimal

from django.shortcuts import get_object_or_404
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts.api.base import AdminView, Input, Text
from budgets.money import gpu_hours
from proxy.batches import oversight
from proxy.batches.models import Batch


class BatchFilters(Input):
    org = Text(source="team__org__name", required=False)
    team = Text(source="team__name", required=False)
    key = Text(source="key__id", required=False)
    status = serializers.ChoiceField(Batch.Status.values, required=False)


class BatchOutput(serializers.ModelSerializer[Batch]):
    org = serializers.CharField(source="team.org.name")
    team = serializers.CharField(source="team.name")
    user = serializers.CharField(source="user.name", allow_null=True)
    key = serializers.CharField(source="key_id", allow_null=True)
    gpu_hours = serializers.SerializerMethodField()
    estimated_gpu_hours = serializers.SerializerMethodField()
    estimated_end = serializers.SerializerMethodField()
    ended_at = serializers.DateTimeField(allow_null=True)

    class Meta:
        model = Batch
        fields = [
            *("id", "org", "team", "user", "key", "endpoint", "model", "status", "waits_for", "why_waiting"),
            *("total", "completed", "failed", "input_tokens", "output_tokens", "gpu_hours"),
            *("estimated_gpu_hours", "estimated_end", "created_at", "expires_at", "ended_at"),
        ]

    def get_gpu_hours(self, batch: Batch) -> Decimal:
        return gpu_hours(batch.cost)

    def get_estimated_gpu_hours(self, batch: Batch) -> Decimal | None:
        cost = oversight.estimate(batch, timezone.now()).cost
        return None if cost is None else gpu_hours(cost)

    def get_estimated_end(self, batch: Batch) -> datetime | None:
        return oversight.estimate(batch, timezone.now()).ends_at


class BatchList(AdminView):
    @extend_schema(parameters=[BatchFilters], responses=BatchOutput(many=True))
    def get(self, request: Request) -> Response:
        return self.listing(oversight.visible_to(self.actor), BatchOutput, BatchFilters)


class BatchDetail(AdminView):
    @extend_schema(responses=BatchOutput)
    def get(self, request: Request, batch_id: str) -> Response:
        return Response(BatchOutput(get_object_or_404(oversight.visible_to(self.actor), pk=batch_id)).data)


class BatchCancel(AdminView):
    @extend_schema(request=None, responses=BatchOutput)
    def post(self, request: Request, batch_id: str) -> Response:
        self.read(Input)
        return Response(BatchOutput(oversight.cancel(self.actor, get_object_or_404(Batch, pk=batch_id))).data)
