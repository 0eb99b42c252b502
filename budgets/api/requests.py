"""The routes for the records of past requests."""

from datetime import timedelta
from typing import Any

from django.http import Http404, HttpResponseBase
from django.utils import timezone
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts.api.base import AdminView, Input, Text
from accounts.models import Names
from budgets.api.budgets import GpuHours
from budgets.models import Outcome, UsageRecord
from budgets.reports import past_requests
from budgets.reports.amounts import as_price
from budgets.reports.download import download
from budgets.reports.ranges import Range, parse_range


class RequestOutput(serializers.ModelSerializer[UsageRecord]):
    user = serializers.SerializerMethodField()
    tags = serializers.SerializerMethodField()
    gpu_hours = GpuHours(source="cost")
    per_gpu_hour = serializers.SerializerMethodField()

    class Meta:
        model = UsageRecord
        exclude = ["user_id", "cost", "price"]

    def get_user(self, record: UsageRecord) -> str | None:
        people: dict[int, str] = self.context["people"]
        return people.get(record.user_id)

    def get_per_gpu_hour(self, record: UsageRecord) -> float | None:
        return float(as_price(record.price, record.currency)) if record.currency else None

    def get_tags(self, record: UsageRecord) -> list[str]:
        return record.tags.split(",") if record.tags else []


class RequestFilter(Input):
    user = Text(required=False)
    key = Text(required=False)
    org = Text(required=False)
    team = Text(required=False)
    model = Text(required=False)
    outcome = serializers.ChoiceField(Outcome.values, required=False)
    format = serializers.ChoiceField(["json", "csv"], default="json")

    def get_fields(self) -> dict[str, Any]:
        """Python has no attribute called `from`."""
        start = Text(required=False, help_text="Included: a local day, or RFC 3339. A day ago, if left out.")
        return super().get_fields() | {"from": start, "to": Text(required=False, help_text="Excluded.")}


class RequestList(AdminView):
    @extend_schema(
        summary="List past requests, newest first",
        parameters=[RequestFilter],
        responses={(200, "application/json"): RequestOutput(many=True), (200, "text/csv"): OpenApiTypes.STR},
    )
    def get(self, request: Request) -> HttpResponseBase:
        where, names = self.query(RequestFilter), Names.load()
        format, range = where.pop("format"), _range(where.pop("from", ""), where.pop("to", ""))
        records = past_requests.ended_within(self.actor, names, range, **where)
        if format == "csv":
            return download(request._request, past_requests.report(records, names), format)
        page = self.paginate_queryset(records.order_by("-finished_at", "-id"))
        return self.get_paginated_response(_described(list(page or ()), names))


class RequestDetail(AdminView):
    @extend_schema(summary="What happened to one request", responses=RequestOutput)
    def get(self, request: Request, request_id: str) -> Response:
        if not (record := past_requests.with_id(self.actor, request_id)):
            raise Http404("There is no such request. A record appears just after its request ends.")
        return Response(_described([record], Names.load())[0])


def _range(start: str, end: str) -> Range:
    if end and not start:
        raise serializers.ValidationError({"from": 'Give "from" with "to".'})
    now, day = timezone.now(), timedelta(days=1)
    # An open end lies ahead, since another replica's clock may too.
    return parse_range(start or (now - day).isoformat(), end or (now + day).isoformat()).in_time()


def _described(records: list[UsageRecord], names: Names) -> Any:
    context = {"people": past_requests.names_of_people(records)}
    current = [record.under_current_names(names) for record in records]
    return RequestOutput(current, many=True, context=context).data
