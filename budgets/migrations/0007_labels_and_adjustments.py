import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0015_leavers"),
        ("budgets", "0006_days_prices_and_grants"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Adjustment",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("org", models.CharField(max_length=64)),
                ("team", models.CharField(max_length=64)),
                ("project", models.CharField(blank=True, max_length=64)),
                ("model", models.CharField(blank=True, max_length=200)),
                ("pool", models.CharField(blank=True, max_length=64)),
                ("tags", models.TextField(blank=True, help_text="Sorted, and joined by commas.")),
                (
                    "day",
                    models.DateField(
                        help_text="In the billing zone. A month's rollup has the local month's first day."
                    ),
                ),
                (
                    "price",
                    models.BigIntegerField(
                        default=0, help_text="Millionths of the currency for each GPU-hour."
                    ),
                ),
                ("currency", models.CharField(blank=True, default="", max_length=3)),
                (
                    "grant",
                    models.CharField(blank=True, default="", help_text="The funding code.", max_length=64),
                ),
                ("key", models.CharField(max_length=64)),
                ("user_id", models.BigIntegerField(default=0, help_text="0 for a key without an owner.")),
                (
                    "scope",
                    models.CharField(help_text="The scope that was named for correction.", max_length=200),
                ),
                ("cost", models.BigIntegerField(help_text="Nano-GPU-hours. A credit is negative.")),
                ("reason", models.CharField(max_length=500)),
                (
                    "correction",
                    models.CharField(
                        blank=True,
                        db_index=True,
                        help_text="Shared by the rows that were made together.",
                        max_length=64,
                    ),
                ),
                (
                    "booked_on",
                    models.DateField(
                        db_index=True, help_text="When reports count it. Budgets count it on `day`."
                    ),
                ),
                ("repriced_from", models.DateField(blank=True, null=True)),
                ("repriced_to", models.DateField(blank=True, null=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("created_by", models.CharField(blank=True, max_length=320)),
            ],
        ),
        migrations.RemoveConstraint(
            model_name="budget",
            name="one_budget",
        ),
        migrations.AddField(
            model_name="budget",
            name="default",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="copies",
                to="budgets.budget",
            ),
        ),
        migrations.AddField(
            model_name="budget",
            name="ends_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="budget",
            name="label",
            field=models.CharField(
                blank=True, default="", help_text="A grant's funding code.", max_length=64
            ),
        ),
        migrations.AddField(
            model_name="budget",
            name="starts_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AlterField(
            model_name="alert",
            name="period",
            field=models.CharField(
                choices=[("day", "Day"), ("week", "Week"), ("month", "Month"), ("once", "Once")], max_length=8
            ),
        ),
        migrations.AlterField(
            model_name="budget",
            name="kind",
            field=models.CharField(
                choices=[
                    ("org", "Organisation"),
                    ("team", "Team"),
                    ("project", "Project"),
                    ("user", "Person"),
                    ("members", "Each member of a team"),
                    ("key", "Key"),
                    ("tag", "Tag"),
                ],
                max_length=16,
            ),
        ),
        migrations.AlterField(
            model_name="budget",
            name="period",
            field=models.CharField(
                choices=[("day", "Day"), ("week", "Week"), ("month", "Month"), ("once", "Once")], max_length=8
            ),
        ),
        migrations.AddConstraint(
            model_name="budget",
            constraint=models.UniqueConstraint(fields=("scope", "model", "label"), name="one_budget"),
        ),
        migrations.AddIndex(
            model_name="adjustment",
            index=models.Index(fields=["day"], name="adjustments_by_day"),
        ),
    ]
