from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("budgets", "0003_indexes_and_count"),
    ]

    operations = [
        migrations.AddField(
            model_name="budget",
            name="bounds",
            field=models.JSONField(blank=True, db_default=models.Value({}, models.JSONField()), default=dict),
        ),
    ]
