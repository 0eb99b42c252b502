"""Serializer fields and small helpers that the admin API's views share."""

from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from django.db.models import Model, QuerySet
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers
from rest_framework.response import Response

from accounts.api.base import Input, Text
from llmflow.core.config.values import parse_duration
from llmflow.core.times import FORMS, parse_time

M = TypeVar("M", bound=Model)


class Named(Input):
    name = Text()


@extend_schema_field({"type": "string", "example": "24h"})
class Duration(serializers.Field[timedelta, Any, str, Any]):
    """Written as in the configuration."""

    def to_internal_value(self, data: Any) -> timedelta:
        try:
            return timedelta(seconds=parse_duration(data))
        except ValueError as error:
            raise serializers.ValidationError(f"It {error}.") from None

    def to_representation(self, value: timedelta) -> str:
        seconds = value.total_seconds()
        return f"{seconds:f}".rstrip("0").rstrip(".") + "s" if seconds % 3600 else f"{seconds / 3600:.0f}h"


class Time(serializers.DateTimeField):
    def to_internal_value(self, value: Any) -> datetime:
        if not (isinstance(value, str) and (moment := parse_time(value))):
            raise serializers.ValidationError(f"Write it as {FORMS}.")
        return moment.astimezone(UTC)


def referred_to(rows: QuerySet[M], field: str, what: str) -> M:
    """The first of `rows`, or a validation error on the request's `field` that named it."""
    if (row := rows.first()) is None:
        raise serializers.ValidationError({field: f"There is no such {what}."})
    return row


def shown_once(body: dict[str, Any], status: int = 201) -> Response:
    return Response(body, status, headers={"Cache-Control": "no-store"})
