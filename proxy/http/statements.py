"""GET /admin/statements: each organisation's statement for a month."""

from django.http import StreamingHttpResponse
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.request import Request

from accounts.api.base import AdminView
from budgets.api.usage import FORMAT, REPORT_RESPONSES, format_in
from budgets.reports.download import download
from budgets.reports.ranges import parse_month
from proxy.statements.monthly import as_report, statements_of


class Statements(AdminView):
    @extend_schema(
        summary="Read a month's statements",
        tags=["statements"],
        parameters=[
            OpenApiParameter("month", required=True, description="Such as 2026-10."),
            OpenApiParameter("org", description="By default, all that the caller may read."),
            FORMAT,
        ],
        responses=REPORT_RESPONSES,
    )
    def get(self, request: Request) -> StreamingHttpResponse:
        self.refuse_parameters_but({"month", "org", "format"})
        query = request.query_params
        format, month = format_in(query), parse_month(query.get("month", ""))
        statements = statements_of(self.actor, month, query.get("org", ""))
        return download(request._request, as_report(statements), format)
