from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0017_bounds_on_projects"),
    ]

    operations = [
        migrations.AddField(
            model_name="key",
            name="allowed_models",
            field=models.JSONField(blank=True, db_default=models.Value([], models.JSONField()), default=list),
        ),
    ]
