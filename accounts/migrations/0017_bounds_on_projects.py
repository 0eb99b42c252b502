from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("accounts", "0016_front_ends")]

    operations = [
        migrations.AddField(
            model_name="project",
            name="bounds",
            field=models.JSONField(blank=True, db_default=models.Value({}, models.JSONField()), default=dict),
        ),
    ]
