"""The routes that list, preview and make adjustments."""

from datetime import date
from decimal import Decimal
from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts.api.base import AdminView, Input, Text
from budgets.adjustments import services
from budgets.adjustments.summaries import Summary, first_rows, summaries_of
from budgets.reports.lines import Line, Total
from budgets.reports.ranges import Days
from llmflow.core.times import YEARS


class Exact(serializers.FloatField):
    """A JSON number, read as it was written."""

    def __init__(self, **options: Any) -> None:
        super().__init__(required=False, **options)

    def to_internal_value(self, data: Any) -> Any:
        if type(data) not in (int, float):
            self.fail("invalid")
        return Decimal(str(data))


class Day(serializers.DateField):
    def to_internal_value(self, value: Any) -> date:
        if (day := super().to_internal_value(value)).year not in YEARS:
            raise serializers.ValidationError(f"Use a year from {YEARS[0]} to {YEARS[-1]}.")
        return day


class AdjustmentTerms(Input):
    name = Text(max_length=200, required=False, allow_blank=True)
    model = Text(max_length=200, required=False, allow_blank=True)
    reason = Text(max_length=services.MAX_REASON_LENGTH)
    restate = serializers.BooleanField(required=False, help_text="Change the statement of an ended month.")
    id = serializers.SlugField(max_length=64, required=False, help_text="A repeated one gets 409.")
    preview = serializers.BooleanField(required=False, help_text="Show the result, and store nothing.")


class AmountTerms(AdjustmentTerms):
    kind = Text(help_text=f"One of {', '.join(services.AMOUNT_KINDS)}.")
    gpu_hours = Exact(help_text="Negative for a credit.")
    amount = Exact(help_text="Money, in place of GPU-hours.")
    grant = Text(max_length=64, required=False, allow_blank=True)
    day = Day(required=False, help_text="The day that it concerns. Today by default.")


class RepricingTerms(AdjustmentTerms):
    kind = Text(help_text=f"One of {', '.join(services.REPRICING_KINDS)}.")
    per_gpu_hour = Exact()
    input_per_mtok = Exact()
    cached_per_mtok = Exact()
    output_per_mtok = Exact()
    audio_per_minute = Exact()

    def get_fields(self) -> dict[str, Any]:
        # "from" cannot be the name of an attribute.
        return super().get_fields() | {"from": Day(help_text="Included."), "to": Day(help_text="Excluded.")}


class LineOutput(serializers.Serializer[Line]):
    month = serializers.CharField()
    org = serializers.CharField()
    team = serializers.CharField(allow_blank=True)
    grant = serializers.CharField(allow_blank=True)
    model = serializers.CharField(allow_blank=True)
    gpu_hours = serializers.FloatField()
    per_gpu_hour = serializers.FloatField(allow_null=True)
    amount = serializers.FloatField(allow_null=True)
    currency = serializers.CharField(allow_blank=True)


class TotalOutput(serializers.Serializer[Total]):
    gpu_hours = serializers.FloatField()
    amounts = serializers.DictField(child=serializers.FloatField(), help_text="By currency.")


class AdjustmentOutput(serializers.Serializer[Summary]):
    id = serializers.CharField(source="row.correction")
    kind = serializers.CharField()
    name = serializers.CharField(allow_blank=True)
    reason = serializers.CharField(source="row.reason")
    first_day = serializers.DateField(source="row.repriced_from", allow_null=True, help_text="If repriced.")
    last_day = serializers.DateField(source="row.repriced_to", allow_null=True)
    created_at = serializers.DateTimeField(source="row.created_at")
    created_by = serializers.CharField(source="made_by")
    total = TotalOutput()
    lines = LineOutput(many=True)


class AdjustmentView(AdminView):
    def answer(self, terms: services.Amount | services.Repricing, is_preview: bool) -> Response:
        summary = (services.preview if is_preview else services.adjust)(self.actor, terms)
        return Response(AdjustmentOutput(summary).data, 201 if summary.lines and not is_preview else 200)


class AdjustmentList(AdjustmentView):
    @extend_schema(summary="List adjustments, newest first", responses=AdjustmentOutput(many=True))
    def get(self, request: Request) -> Response:
        self.query(Input)
        summaries = summaries_of(self.actor, self.paginate_queryset(first_rows(self.actor)) or [])
        return self.get_paginated_response([AdjustmentOutput(summary).data for summary in summaries])

    @extend_schema(
        summary="Credit or charge a scope",
        request=AmountTerms,
        responses={200: AdjustmentOutput, 201: AdjustmentOutput},
    )
    def post(self, request: Request) -> Response:
        fields = self.read(AmountTerms)
        is_preview = fields.pop("preview", False)
        return self.answer(services.Amount(**fields), is_preview)


class Reprice(AdjustmentView):
    @extend_schema(
        summary="Reprice some days of a scope's usage",
        request=RepricingTerms,
        responses={200: AdjustmentOutput, 201: AdjustmentOutput},
    )
    def post(self, request: Request) -> Response:
        fields = self.read(RepricingTerms)
        is_preview, days = fields.pop("preview", False), Days(fields.pop("from"), fields.pop("to"))
        return self.answer(services.Repricing(days=days, **fields), is_preview)
