"""The routes for spend reports."""

from django.http import QueryDict, StreamingHttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request

from accounts.api.base import AdminView
from budgets.reports import spend
from budgets.reports.download import download
from budgets.reports.formats import FORMATS
from budgets.reports.ranges import parse_range

RANGE = [
    OpenApiParameter("from", required=True, description="Included: a local day, or RFC 3339."),
    OpenApiParameter("to", required=True, description="Excluded."),
]
FORMAT = OpenApiParameter("format", default="json", enum=list(FORMATS))
REPORT_RESPONSES = {
    (200, "application/json"): OpenApiTypes.OBJECT,
    (200, "text/csv"): OpenApiTypes.STR,
    (200, "text/plain"): OpenApiTypes.STR,
}


def format_in(query: QueryDict) -> str:
    if (format := query.get("format") or "json") not in FORMATS:
        raise serializers.ValidationError({"format": f"Use one of {', '.join(FORMATS)}."})
    return format


class ReportView(AdminView):
    def report(self, group_by: str, format: str) -> StreamingHttpResponse:
        query = self.request.query_params
        period = parse_range(query.get("from", ""), query.get("to", ""))
        if (pauses := query.get("pauses", "false").lower()) not in ("true", "false"):
            raise serializers.ValidationError({"pauses": "Use true or false."})
        report = spend.report(self.actor, period, spend.parse_groups(group_by), with_pauses=pauses == "true")
        return download(self.request._request, report, format)


class Spend(ReportView):
    @extend_schema(
        summary="Report spend",
        parameters=[
            *RANGE,
            OpenApiParameter(
                "group_by", default="org,team", description=f"Any of {', '.join(spend.GROUPS)}."
            ),
            OpenApiParameter("pauses", bool, description=f"Adds {', '.join(spend.PAUSES)}."),
            FORMAT,
        ],
        responses=REPORT_RESPONSES,
    )
    def get(self, request: Request) -> StreamingHttpResponse:
        self.refuse_parameters_but({"from", "to", "group_by", "pauses", "format"})
        query = request.query_params
        return self.report(query.get("group_by") or "org,team", format_in(query))


class UsageCsv(ReportView):
    @extend_schema(
        summary="Report spend by team and pool",
        parameters=RANGE,
        responses={(200, "text/csv"): OpenApiTypes.STR},
    )
    def get(self, request: Request) -> StreamingHttpResponse:
        self.refuse_parameters_but({"from", "to"})
        return self.report("team,pool", "csv")
