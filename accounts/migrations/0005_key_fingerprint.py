from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0004_fill_in_from_the_audit_log"),
    ]

    operations = [
        migrations.AddField(
            model_name="audithead",
            name="key_fingerprint",
            field=models.CharField(blank=True, db_default="", default="", max_length=64),
        ),
    ]
