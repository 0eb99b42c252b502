from django.db import migrations, models

ALTER = "ALTER TABLE budgets_usagerecord"
FIELD = models.CharField(blank=True, default="", help_text="The `id` in its answer.", max_length=96)


class Migration(migrations.Migration):
    dependencies = [("budgets", "0015_rollups_with_audio")]

    operations = [
        # On SQLite, `AddField` would copy the whole table.
        migrations.RunSQL(
            f"{ALTER} ADD COLUMN answer_id varchar(96) NOT NULL DEFAULT ''",
            f"{ALTER} DROP COLUMN answer_id",
            state_operations=[migrations.AddField("usagerecord", "answer_id", FIELD)],
        ),
        migrations.AddIndex("usagerecord", models.Index(fields=["answer_id"], name="records_by_answer")),
    ]
