from datetime import datetime
from decimal import Decimal
from typing import Any

from django.core.exceptions import ValidationError
from rest_framework import serializers

from budgets.money import gpu_hours
from budgets.reports.ranges import parse_moment


class GpuHours(serializers.FloatField):
    """Read as a decimal for the services, and written from nano-GPU-hours."""

    def to_internal_value(self, data: Any) -> Any:
        if type(data) not in (int, float):
            self.fail("invalid")
        return Decimal(str(data))

    def to_representation(self, value: Any) -> Any:
        return float(gpu_hours(value))


class Moment(serializers.DateTimeField):
    def to_internal_value(self, value: Any) -> datetime:
        try:
            return parse_moment(value if isinstance(value, str) else "", str(self.field_name))
        except ValidationError as error:
            raise serializers.ValidationError(error.messages) from None
