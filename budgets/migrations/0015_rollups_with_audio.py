from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("budgets", "0014_indexes_by_key_and_scope"),
    ]

    operations = [
        migrations.AddIndex(
            model_name="teamrollup",
            index=models.Index(
                condition=models.Q(("audio_ms__gt", 0)), fields=["span"], name="team_rollups_with_audio"
            ),
        ),
    ]
