from datetime import UTC
from typing import Any

from django.db import migrations, models
from django.db.models.functions import TruncDate


def fill_in_days(apps: Any, schema_editor: Any) -> None:
    """Days were UTC's until there was a billing zone."""
    rows = apps.get_model("proxy", "ShareHour").objects.using(schema_editor.connection.alias)
    rows.update(day=TruncDate("start", tzinfo=UTC))


class Migration(migrations.Migration):
    dependencies = [("proxy", "0001_initial")]

    operations = [
        migrations.RemoveConstraint("sharehour", "one_share_hour"),
        migrations.AddField("sharehour", "day", models.DateField(null=True)),
        migrations.RunPython(fill_in_days, migrations.RunPython.noop),
        migrations.AlterField(
            "sharehour", "day", models.DateField(db_index=True, help_text="In the billing zone of the time.")
        ),
        migrations.AddField(
            "sharehour",
            "outage",
            models.FloatField(default=0, help_text="What else it was entitled to, had all servers worked."),
        ),
        migrations.AddField(
            "sharehour",
            "overcommit",
            models.FloatField(default=0, help_text="What it borrowed that no organisation lent."),
        ),
        migrations.AddConstraint(
            "sharehour",
            models.UniqueConstraint(fields=("start", "day", "pool", "org"), name="one_share_hour"),
        ),
    ]
