from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="ShareHour",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("start", models.DateTimeField()),
                ("pool", models.CharField(max_length=64)),
                ("org", models.CharField(max_length=64)),
                ("entitled", models.FloatField(help_text="Its reservation, as far as it had demand for it.")),
                ("received", models.FloatField(help_text="All that it held, the borrowed included.")),
                ("lent", models.FloatField(help_text="What others held of its reservation.")),
                ("borrowed", models.FloatField(help_text="What it held beyond its reservation.")),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("start", "pool", "org"), name="one_share_hour")
                ],
            },
        ),
    ]
