from typing import Any

from django.db import migrations, models


def _id() -> Any:
    return models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")


class Migration(migrations.Migration):
    dependencies = [("proxy", "0002_days_and_outages")]

    operations = [
        migrations.CreateModel(
            "JoinedServer",
            [
                ("id", _id()),
                ("name", models.CharField(max_length=64, unique=True)),
                ("model", models.CharField(max_length=200)),
                ("base_url", models.CharField(max_length=300, unique=True)),
                ("max_active", models.PositiveIntegerField(null=True)),
                ("lease", models.FloatField(help_text="In seconds.")),
                ("expires_at", models.DateTimeField(help_text="When its lease runs out.")),
                ("ends_at", models.DateTimeField(help_text="When its job ends.", null=True)),
                (
                    "drain",
                    models.BooleanField(default=False, help_text="Whether it has asked for that itself."),
                ),
            ],
        ),
        migrations.CreateModel(
            "Drain",
            [
                ("id", _id()),
                ("base_url", models.TextField(unique=True)),
                ("joined_as", models.CharField(blank=True, max_length=64)),
                ("ends_at", models.DateTimeField(null=True)),
                (
                    "missing_since",
                    models.DateTimeField(help_text="When its server left the catalogue.", null=True),
                ),
            ],
        ),
    ]
