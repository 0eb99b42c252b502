"""Without its threshold, an alert that was sent for the present period would be raised again."""

from datetime import timedelta
from decimal import Decimal
from typing import Any

from django.db import migrations
from django.utils import timezone


def fill_in(apps: Any, schema_editor: Any) -> None:
    alerts = apps.get_model("budgets", "Alert").objects.using(schema_editor.connection.alias)
    present = list(
        alerts.filter(event="budget.exhausted", period_start__gt=timezone.now() - timedelta(days=32))
    )
    for alert in present:
        alert.threshold = round(Decimal(str(alert.content["effective_limit"])) * 10**9)
    alerts.bulk_update(present, ["threshold"], batch_size=500)


class Migration(migrations.Migration):
    dependencies = [("budgets", "0008_asking_and_alerts")]

    operations = [migrations.RunPython(fill_in, migrations.RunPython.noop)]
