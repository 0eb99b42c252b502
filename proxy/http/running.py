"""GET /admin/running and DELETE /admin/running/{id}: the open requests of all replicas, and a cancel."""

from dataclasses import asdict
from typing import Any

from django.http import HttpResponseBase
from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts import change_rates
from accounts.api.base import AdminView, Input
from budgets.money import NANO
from budgets.reports.last_minutes import MINUTES
from llmflow.core.http import error_response
from proxy.http.activity import KEYS_OF_EACH, activity_seen_by
from proxy.http.cancelling import ReplicaMissing, cancel_request, find_request
from proxy.pipeline.census import MAX_ROWS, STATES

Row = dict[str, Any]


class RunningFilters(Input):
    org = serializers.CharField(required=False, max_length=200)
    team = serializers.CharField(required=False, max_length=200)
    user = serializers.CharField(required=False, max_length=320)
    key = serializers.CharField(required=False, max_length=200, help_text="A key's ID.")
    model = serializers.CharField(required=False, max_length=200)
    state = serializers.ChoiceField(STATES, required=False, help_text="Narrows `data` alone.")
    limit = serializers.IntegerField(min_value=1, max_value=MAX_ROWS, default=MAX_ROWS)


class Whose(serializers.Serializer[Row]):
    org = serializers.CharField()
    team = serializers.CharField()
    user = serializers.CharField(allow_null=True, help_text="Null for a key without an owner.")


class OpenRequestOutput(Whose):
    id = serializers.CharField()
    state = serializers.ChoiceField(STATES)
    key = serializers.CharField()
    model = serializers.CharField()
    endpoint = serializers.CharField()
    batch = serializers.BooleanField(help_text="Whether it is in the batch class.")
    slots = serializers.IntegerField(help_text="Those that it holds or waits for.")
    borrowed = serializers.BooleanField()
    age_ms = serializers.IntegerField()
    prompt_tokens = serializers.IntegerField()
    completion_tokens = serializers.IntegerField()
    gpu_hours = serializers.FloatField(help_text="So far. Like the tokens, it may be an estimate.")


class StateCounts(serializers.Serializer[Row]):
    running = serializers.IntegerField()
    paused = serializers.IntegerField()
    waiting = serializers.IntegerField()


class HeavyUserOutput(Whose, StateCounts):
    keys = serializers.ListField(child=serializers.CharField(), help_text=f"{KEYS_OF_EACH} IDs at most.")
    ended = serializers.IntegerField(
        help_text=f"Requests of the last {MINUTES} minutes, but for refused ones."
    )
    slots = serializers.IntegerField(help_text="Held now.")
    tokens = serializers.IntegerField(help_text="Of the ended and the open requests.")
    gpu_hours = serializers.FloatField(help_text="Of the ended and the open requests.")


class RunningOutput(serializers.Serializer[Row]):
    data = OpenRequestOutput(many=True, help_text="By state, then oldest first.")  # type: ignore[assignment]
    next = serializers.URLField(allow_null=True, help_text="Always null. Use a filter to see others.")
    counts = StateCounts(help_text="All that match, listed or not.")
    heaviest = HeavyUserOutput(many=True)
    missing_replicas = serializers.IntegerField(help_text="They did not answer, so their part is left out.")


class Running(AdminView):
    pagination_class = None

    @extend_schema(
        summary="List the running, paused and waiting requests, and the heaviest users",
        operation_id="running_list",
        parameters=[RunningFilters],
        responses=RunningOutput,
    )
    def get(self, request: Request) -> Response:
        seen = activity_seen_by(self.actor, **self.query(RunningFilters))

        def shown(row: Row) -> Row:
            return row | {"user": seen.people.get(row["user_id"]), "gpu_hours": row["cost"] / NANO}

        sums = (*STATES, "ended", "slots", "tokens", "cost")
        heaviest = [
            vars(user) | {name: user.sums[name] for name in sums} | {"keys": user.keys}
            for user in seen.heaviest
        ]
        answer = {
            "data": [shown(asdict(each)) for each in seen.requests],
            "next": None,
            "counts": seen.counts,
            "heaviest": list(map(shown, heaviest)),
            "missing_replicas": seen.missing_replicas,
        }
        return Response(RunningOutput(answer).data)


class RunningDetail(AdminView):
    @extend_schema(summary="Cancel a running, paused or waiting request")
    def delete(self, request: Request, request_id: str) -> HttpResponseBase:
        # Other deletions each undo a change that was counted. Anyone can make requests to cancel.
        if wait := change_rates.limit.take(self.actor):
            raise exceptions.Throttled(wait, change_rates.TOO_MANY)
        try:
            cancel_request(self.actor, find_request(request_id))
        except ReplicaMissing as error:
            refusal = error_response(503, str(error), code="replica_missing")
            refusal["Retry-After"] = 5
            return refusal
        return Response(status=204)
