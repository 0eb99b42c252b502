from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("proxy", "0003_joined_servers"),
    ]

    operations = [
        migrations.CreateModel(
            name="Notice",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("text", models.CharField(max_length=300)),
                (
                    "model",
                    models.CharField(blank=True, help_text="Empty for the whole gateway.", max_length=200),
                ),
                ("starts_at", models.DateTimeField()),
                ("ends_at", models.DateTimeField()),
            ],
        ),
    ]
