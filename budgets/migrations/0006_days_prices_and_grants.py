from datetime import UTC, date
from typing import Any

from django.db import migrations, models
from django.db.models.functions import TruncDate

TERMS: dict[str, "models.Field[Any, Any]"] = {
    "day": models.DateField(
        help_text="In the billing zone. A month's rollup has the local month's first day."
    ),
    "price": models.BigIntegerField(default=0, help_text="Millionths of the currency for each GPU-hour."),
    "currency": models.CharField(blank=True, default="", max_length=3),
    "grant": models.CharField(blank=True, default="", help_text="The funding code.", max_length=64),
}
COLUMNS = {
    "day": f"date NOT NULL DEFAULT '{date.min}'",
    "price": "bigint NOT NULL DEFAULT 0",
    "currency": "varchar(3) NOT NULL DEFAULT ''",
    "grant": "varchar(64) NOT NULL DEFAULT ''",
    "waited_for": "varchar(16) NOT NULL DEFAULT ''",
}
TIMES = {"usagerecord": "finished_at", "rollup": "start", "teamrollup": "start", "scopespend": "start"}
TEAM_DIMENSIONS = ("day", "org", "team", "project", "model", "pool", "tags", "price", "currency", "grant")


def add_column(table: str, name: str, field: "models.Field[Any, Any]") -> migrations.RunSQL:
    """Django would copy the whole of a SQLite table for each new column, and these have millions of rows."""
    return migrations.RunSQL(
        f'ALTER TABLE "budgets_{table}" ADD COLUMN "{name}" {COLUMNS[name]}',
        f'ALTER TABLE "budgets_{table}" DROP COLUMN "{name}"',
        state_operations=[migrations.AddField(table, name, field.clone())],
    )


def fill_in_days(apps: Any, schema_editor: Any) -> None:
    """Until now, every day was a UTC one."""
    for table, time in TIMES.items():
        apps.get_model("budgets", table).objects.update(day=TruncDate(time, tzinfo=UTC))


class Migration(migrations.Migration):
    dependencies = [("budgets", "0005_bounds_from_the_audit_log")]

    operations = [
        *(
            add_column(table, name, field)
            for table in ("usagerecord", "rollup", "teamrollup")
            for name, field in TERMS.items()
        ),
        add_column("usagerecord", "waited_for", models.CharField(blank=True, default="", max_length=16)),
        add_column("scopespend", "day", models.DateField()),
        add_column(
            "scopespend",
            "grant",
            models.CharField(blank=True, default="", help_text="This scope's own, if any.", max_length=64),
        ),
        migrations.RunPython(fill_in_days, migrations.RunPython.noop),
        migrations.RemoveConstraint("rollup", "one_rollup"),
        migrations.AddConstraint(
            "rollup",
            models.UniqueConstraint(
                fields=("span", "start", *TEAM_DIMENSIONS, "key", "user_id"), name="one_rollup"
            ),
        ),
        migrations.RemoveConstraint("teamrollup", "one_team_rollup"),
        migrations.AddConstraint(
            "teamrollup",
            models.UniqueConstraint(fields=("span", "start", *TEAM_DIMENSIONS), name="one_team_rollup"),
        ),
        migrations.RemoveConstraint("scopespend", "one_scope_spend"),
        migrations.RemoveField("scopespend", "start"),
        migrations.AddField(
            "scopespend",
            "adjusted",
            models.BigIntegerField(db_default=0, default=0, help_text="The adjustments' part of the cost."),
        ),
        migrations.AddConstraint(
            "scopespend",
            models.UniqueConstraint(fields=("scope", "day", "model", "grant"), name="one_scope_spend"),
        ),
    ]
