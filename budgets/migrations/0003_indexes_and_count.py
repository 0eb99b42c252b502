from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("budgets", "0002_stored_position"),
    ]

    operations = [
        migrations.AddField(
            model_name="usagerecord",
            name="count",
            field=models.PositiveIntegerField(
                db_default=1, default=1, help_text="The requests that it stands for."
            ),
        ),
        migrations.AddIndex(
            model_name="rollup",
            index=models.Index(fields=["team", "span", "start"], name="rollups_of_team"),
        ),
        migrations.AddIndex(
            model_name="teamrollup",
            index=models.Index(fields=["team", "span", "start"], name="team_rollups_of_team"),
        ),
        migrations.AddIndex(
            model_name="usagerecord",
            index=models.Index(fields=["user_id", "finished_at"], name="records_of_user"),
        ),
        migrations.AddIndex(
            model_name="usagerecord",
            index=models.Index(fields=["team", "finished_at"], name="records_of_team"),
        ),
    ]
