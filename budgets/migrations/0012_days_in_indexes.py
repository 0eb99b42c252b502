from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("budgets", "0011_pauses_and_moves"),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name="rollup",
            name="rollups_of_user",
        ),
        migrations.RemoveIndex(
            model_name="rollup",
            name="rollups_of_team",
        ),
        migrations.RemoveIndex(
            model_name="teamrollup",
            name="team_rollups_of_team",
        ),
        migrations.AddIndex(
            model_name="rollup",
            index=models.Index(fields=["user_id", "span", "start", "day"], name="rollups_of_user"),
        ),
        migrations.AddIndex(
            model_name="rollup",
            index=models.Index(fields=["team", "span", "start", "day"], name="rollups_of_team"),
        ),
        migrations.AddIndex(
            model_name="teamrollup",
            index=models.Index(fields=["team", "span", "start", "day"], name="team_rollups_of_team"),
        ),
    ]
