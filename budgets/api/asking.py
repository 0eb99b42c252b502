"""The routes that ask for more on a budget, and that answer."""

from typing import Any

from django.http import Http404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts import rights
from accounts.api.base import AdminView, Input, Text
from budgets.api.budgets import BudgetName, GpuHours, LocalTime
from budgets.asking import services
from budgets.asking.reach import known_to
from budgets.models import Budget, BudgetRequest, RequestState
from llmflow.core import config
from llmflow.core.spelling import fold


class Asking(BudgetName):
    amount = GpuHours()
    reason = Text()
    expires_at = LocalTime(required=False)


class Declining(Input):
    answer = Text(required=False, allow_blank=True)


class Approving(Declining):
    amount = GpuHours(required=False)
    expires_at = LocalTime(required=False)


class BudgetRequestFilter(Input):
    state = serializers.ChoiceField(RequestState.values, required=False)


class RequestedBudget(serializers.Serializer[Budget]):
    kind = serializers.CharField()
    name = serializers.CharField()
    model = serializers.CharField(allow_blank=True)
    label = serializers.CharField(allow_blank=True)  # type: ignore[assignment]


class BudgetRequestOutput(serializers.Serializer[BudgetRequest]):
    id = serializers.CharField()
    budget = RequestedBudget()
    state = serializers.ChoiceField(RequestState.values)
    asked_by = serializers.CharField()
    asked_at = serializers.DateTimeField()
    amount = GpuHours()
    expires_at = serializers.DateTimeField()
    reason = serializers.CharField()
    decided_by = serializers.CharField(allow_null=True)
    decided_at = serializers.DateTimeField(allow_null=True)
    answer = serializers.CharField(allow_blank=True)
    approved_amount = GpuHours(allow_null=True)
    approved_until = serializers.DateTimeField(allow_null=True)


class BudgetRequestList(AdminView):
    @extend_schema(
        summary="List budget requests, the newest first",
        parameters=[BudgetRequestFilter],
        responses=BudgetRequestOutput(many=True),
    )
    def get(self, request: Request) -> Response:
        found = services.requests_seen_by(self.actor).order_by("-asked_at", "pk")
        if state := self.query(BudgetRequestFilter).get("state"):
            found = found.in_state(state)
        page: Any = self.paginate_queryset(found)
        return self.get_paginated_response(BudgetRequestOutput(page, many=True).data)

    @extend_schema(summary="Ask for more on a budget", request=Asking, responses={201: BudgetRequestOutput})
    def post(self, request: Request) -> Response:
        given = self.read(Asking)
        budget = self._budget(*(given.pop(name, "") for name in ("kind", "name", "model", "label")))
        return Response(BudgetRequestOutput(services.ask(self.actor, budget, **given)).data, 201)

    def _budget(self, kind: str, name: str, model: str, label: str) -> Budget:
        model = config.current().model_names.get(model, model)
        alike = known_to(self.actor).filter(kind=kind, model=model, label=label)
        team, _, person = name.partition("/")
        if kind == "user":
            found = [each for each in alike.filter(team__name=team) if fold(str(each.user)) == fold(person)]
        else:
            found = list(alike.filter(scope=f"{kind}:{name}"))
        rights.require(bool(found), "ask for more on this budget, or there is none of that name")
        return found[0]


class BudgetRequestView(AdminView):
    def to_answer(self, id: str) -> BudgetRequest:
        found = services.requests_seen_by(self.actor).filter(pk=id).first()
        rights.require(found is not None, "answer this request, or there is none with that ID")
        assert found
        return found

    def respond_with(self, asked: BudgetRequest) -> Response:
        return Response(BudgetRequestOutput(asked).data)


class BudgetRequestDetail(BudgetRequestView):
    @extend_schema(summary="Show a budget request", responses=BudgetRequestOutput)
    def get(self, request: Request, id: str) -> Response:
        if not (found := services.requests_seen_by(self.actor).filter(pk=id).first()):
            raise Http404("There is no such budget request.")
        return self.respond_with(found)


class Approve(BudgetRequestView):
    @extend_schema(summary="Approve a budget request", request=Approving, responses=BudgetRequestOutput)
    def post(self, request: Request, id: str) -> Response:
        return self.respond_with(services.approve(self.actor, self.to_answer(id), **self.read(Approving)))


class Decline(BudgetRequestView):
    @extend_schema(summary="Decline a budget request", request=Declining, responses=BudgetRequestOutput)
    def post(self, request: Request, id: str) -> Response:
        return self.respond_with(services.decline(self.actor, self.to_answer(id), **self.read(Declining)))


class Withdraw(BudgetRequestView):
    @extend_schema(summary="Withdraw your budget request", request=None, responses=BudgetRequestOutput)
    def post(self, request: Request, id: str) -> Response:
        self.read(Input)
        return self.respond_with(services.withdraw(self.actor, self.to_answer(id)))
