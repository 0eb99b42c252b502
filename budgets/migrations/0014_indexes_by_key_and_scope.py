from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("budgets", "0013_audio"),
    ]

    operations = [
        migrations.AddIndex(
            model_name="rollup",
            index=models.Index(fields=["key", "span", "start", "day"], name="rollups_of_key"),
        ),
        migrations.AddIndex(
            model_name="scopespend",
            index=models.Index(fields=["scope", "day", "cost"], name="costs_of_scope"),
        ),
    ]
