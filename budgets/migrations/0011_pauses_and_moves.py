from collections import Counter
from typing import Any

from django.db import migrations, models
from django.db.models import F

TEAM_DIMENSIONS = ("org", "team", "project", "model", "pool", "tags", "price", "currency", "grant")
ROLLUPS = {"rollup": (*TEAM_DIMENSIONS, "key", "user_id"), "teamrollup": TEAM_DIMENSIONS}


def add_count(table: str, column: str) -> migrations.SeparateDatabaseAndState:
    """On SQLite, `AddField` would copy the whole table for each column."""
    alter = f"ALTER TABLE budgets_{table}"
    add = f"{alter} ADD COLUMN {column} bigint DEFAULT 0 NOT NULL"
    return migrations.SeparateDatabaseAndState(
        database_operations=[migrations.RunSQL(add, f"{alter} DROP COLUMN {column}")],
        state_operations=[
            migrations.AddField(table, column, models.BigIntegerField(db_default=0, default=0))
        ],
    )


def roll_up_lost_slot_time(apps: Any, editor: Any) -> None:
    database = editor.connection.alias
    records = apps.get_model("budgets", "usagerecord").objects.using(database).filter(reclaimed_slot_ms__gt=0)
    for table, dimensions in ROLLUPS.items():
        lost: Counter[tuple[Any, ...]] = Counter()
        rows = records.values_list("reclaimed_slot_ms", "finished_at", "day", *dimensions)
        for milliseconds, finished_at, day, *values in rows.iterator():
            hour = finished_at.replace(minute=0, second=0, microsecond=0)
            lost["hour", hour, day, *values] += milliseconds
            lost["day", hour.replace(hour=0), day, *values] += milliseconds
            lost["month", hour.replace(day=1, hour=0), day.replace(day=1), *values] += milliseconds
        rollups = apps.get_model("budgets", table).objects.using(database)
        for identity, milliseconds in lost.items():
            which = dict(zip(("span", "start", "day", *dimensions), identity, strict=True))
            rollups.filter(**which).update(reclaimed_slot_ms=F("reclaimed_slot_ms") + milliseconds)


class Migration(migrations.Migration):
    dependencies = [("budgets", "0010_reported_grants")]

    operations = [
        *(add_count("usagerecord", column) for column in ("pauses", "moves", "paused_ms")),
        *(
            add_count(table, column)
            for table in ROLLUPS
            for column in ("pauses", "moves", "reclaimed_slot_ms")
        ),
        migrations.RunPython(roll_up_lost_slot_time, migrations.RunPython.noop),
    ]
