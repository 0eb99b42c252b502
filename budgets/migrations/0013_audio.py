from importlib import import_module

from django.db import migrations

add_count = import_module("budgets.migrations.0011_pauses_and_moves").add_count


class Migration(migrations.Migration):
    dependencies = [("budgets", "0012_days_in_indexes")]

    operations = [add_count(table, "audio_ms") for table in ("usagerecord", "rollup", "teamrollup")]
