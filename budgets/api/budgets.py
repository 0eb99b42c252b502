"""The routes that list, set, raise and remove budgets."""

from datetime import datetime
from decimal import Decimal
from typing import Any

from django.http import Http404
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts.api.base import AdminView, Input, Text
from accounts.api.fields import Time
from budgets import services
from budgets.models import Budget, Period, ScopeKind
from budgets.money import gpu_hours
from budgets.periods import as_datetime, as_text, midnight
from budgets.reports.scope_spend import budgets_with_spend


class GpuHours(serializers.FloatField):
    """GPU-hours in JSON. Input becomes a `Decimal`, and output is converted from nano-GPU-hours."""

    def to_internal_value(self, data: Any) -> Any:
        if type(data) not in (int, float):
            self.fail("invalid")
        return Decimal(str(data))

    def to_representation(self, value: Any) -> Any:
        return float(gpu_hours(value))


class LocalTime(Time):
    """A date alone stands for its start in the billing zone."""

    def to_internal_value(self, value: Any) -> datetime:
        moment = super().to_internal_value(value)
        return moment if ":" in value else as_datetime(midnight(moment.date()))


class BudgetName(Input):
    kind = serializers.ChoiceField(ScopeKind.values)
    name = Text(max_length=200)
    model = Text(max_length=200, required=False, allow_blank=True)
    label = Text(max_length=64, required=False, allow_blank=True)  # type: ignore[assignment]


class BudgetFilter(Input):
    kind = serializers.ChoiceField(ScopeKind.values, required=False)


class BudgetTerms(BudgetName):
    period = serializers.ChoiceField(Period.values)
    max_cost = GpuHours()
    soft_limit = GpuHours(required=False, allow_null=True)
    starts_at = LocalTime(required=False, allow_null=True)
    ends_at = LocalTime(required=False, allow_null=True)
    org = Text(max_length=64, required=False, allow_blank=True, allow_null=True)


class BudgetIncrease(BudgetName):
    amount = GpuHours()
    expires_at = LocalTime(required=False, allow_null=True)


class BudgetOutput(serializers.Serializer[Budget]):
    kind = serializers.ChoiceField(ScopeKind.values)
    name = serializers.CharField()
    model = serializers.CharField(allow_blank=True)
    label = serializers.CharField(allow_blank=True)  # type: ignore[assignment]
    period = serializers.ChoiceField(Period.values)
    starts_at = serializers.DateTimeField(allow_null=True)
    ends_at = serializers.DateTimeField(allow_null=True)
    max_cost = GpuHours()
    soft_limit = GpuHours(allow_null=True)
    increase = GpuHours()
    increase_expires_at = serializers.DateTimeField(allow_null=True)
    effective_limit = GpuHours()
    spent = GpuHours()
    resets_at = serializers.SerializerMethodField()
    is_default = serializers.SerializerMethodField()
    org = serializers.SerializerMethodField()

    @extend_schema_field(serializers.DateTimeField(allow_null=True))
    def get_resets_at(self, budget: Budget) -> str | None:
        return None if budget.is_grant else as_text(budget.resets_at.timestamp())

    def get_is_default(self, budget: Budget) -> bool:
        return budget.default_id is not None

    def get_org(self, budget: Budget) -> str | None:
        return budget.org.name if budget.kind == ScopeKind.TAG and budget.org else None


class BudgetView(AdminView):
    def respond_with(self, budget: Budget) -> Response:
        return Response(BudgetOutput(budgets_with_spend(self.actor).get(pk=budget.pk)).data)

    def handle_exception(self, exc: Exception) -> Any:
        missing = isinstance(exc, Budget.DoesNotExist)
        return super().handle_exception(Http404("There is no such budget.") if missing else exc)


class BudgetList(BudgetView):
    deletes_by_query = True

    @extend_schema(
        summary="List budgets with their spend", parameters=[BudgetFilter], responses=BudgetOutput(many=True)
    )
    def get(self, request: Request) -> Response:
        budgets = budgets_with_spend(self.actor).order_by("pk")
        return self.listing(budgets, BudgetOutput, BudgetFilter)

    @extend_schema(summary="Set a budget", request=BudgetTerms, responses=BudgetOutput)
    def put(self, request: Request) -> Response:
        return self.respond_with(services.set_budget(self.actor, **self.read(BudgetTerms)))

    @extend_schema(summary="Remove a budget", parameters=[BudgetName])
    def delete(self, request: Request) -> Response:
        services.remove_budget(self.actor, **self.query(BudgetName))
        return Response(status=204)


class Increase(BudgetView):
    @extend_schema(summary="Raise a budget for a while", request=BudgetIncrease, responses=BudgetOutput)
    def post(self, request: Request) -> Response:
        return self.respond_with(services.increase_budget(self.actor, **self.read(BudgetIncrease)))
