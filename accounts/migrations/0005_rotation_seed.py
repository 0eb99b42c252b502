from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0004_grounds_from_the_audit_log"),
    ]

    operations = [
        migrations.AddField(
            model_name="rotationschedule",
            name="seed",
            field=models.CharField(blank=True, editable=False, max_length=64),
        ),
    ]
