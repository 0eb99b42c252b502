from decimal import Decimal
from typing import Any

from rest_framework import serializers

from budgets.money import gpu_hours


class GpuHours(serializers.FloatField):
    """GPU-hours in JSON. Input becomes a `Decimal`, and output is converted from nano-GPU-hours."""

    def to_internal_value(self, data: Any) -> Any:
        if type(data) not in (int, float):
            self.fail("invalid")
        return Decimal(str(data))

    def to_representation(self, value: Any) -> Any:
        return float(gpu_hours(value))
