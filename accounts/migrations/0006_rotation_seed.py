from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0005_key_fingerprint"),
    ]

    operations = [
        migrations.AddField(
            model_name="rotationschedule",
            name="seed",
            field=models.CharField(blank=True, editable=False, max_length=64),
        ),
    ]
