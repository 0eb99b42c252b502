import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import proxy.batches.models.batches


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0019_imported_items"),
        ("batches", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Batch",
            fields=[
                ("via", models.CharField(blank=True, max_length=128)),
                ("sealed_key", models.BinaryField(default=b"")),
                ("sealed_with", models.CharField(blank=True, editable=False, max_length=16)),
                (
                    "id",
                    models.CharField(
                        default=proxy.batches.models.batches.new_batch_id,
                        editable=False,
                        max_length=64,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("tags", models.TextField(blank=True)),
                ("endpoint", models.CharField(max_length=64)),
                ("model", models.CharField(blank=True, max_length=200)),
                ("sealed_metadata", models.BinaryField(default=b"")),
                ("input_file_id", models.CharField(max_length=64)),
                ("output_file_id", models.CharField(blank=True, max_length=64)),
                ("error_file_id", models.CharField(blank=True, max_length=64)),
                ("output_seconds", models.PositiveIntegerField(null=True)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("validating", "Validating"),
                            ("in_progress", "In Progress"),
                            ("finalizing", "Finalizing"),
                            ("cancelling", "Cancelling"),
                            ("completed", "Completed"),
                            ("failed", "Failed"),
                            ("expired", "Expired"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="validating",
                        max_length=16,
                    ),
                ),
                ("problems", models.JSONField(default=list)),
                ("waits_for", models.CharField(blank=True, max_length=64)),
                ("why_waiting", models.TextField(blank=True)),
                ("total", models.PositiveIntegerField(default=0)),
                ("completed", models.PositiveIntegerField(default=0)),
                ("failed", models.PositiveIntegerField(default=0)),
                ("input_tokens", models.BigIntegerField(default=0)),
                ("cached_tokens", models.BigIntegerField(default=0)),
                ("output_tokens", models.BigIntegerField(default=0)),
                ("reasoning_tokens", models.BigIntegerField(default=0)),
                ("cost", models.BigIntegerField(default=0, help_text="Nano-GPU-hours.")),
                ("result_bytes", models.BigIntegerField(default=0)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("expires_at", models.DateTimeField(db_index=True)),
                ("in_progress_at", models.DateTimeField(null=True)),
                ("finalizing_at", models.DateTimeField(null=True)),
                ("cancelling_at", models.DateTimeField(null=True)),
                ("completed_at", models.DateTimeField(null=True)),
                ("failed_at", models.DateTimeField(null=True)),
                ("expired_at", models.DateTimeField(null=True)),
                ("cancelled_at", models.DateTimeField(null=True)),
                (
                    "lease_until",
                    models.DateTimeField(db_index=True, default=django.utils.timezone.now, null=True),
                ),
                ("lease_holder", models.CharField(blank=True, max_length=32)),
                ("lease_number", models.PositiveIntegerField(default=0)),
                (
                    "input",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="batches",
                        to="batches.file",
                    ),
                ),
                (
                    "key",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="accounts.key",
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="accounts.team"
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "batches",
            },
        ),
        migrations.CreateModel(
            name="LineResult",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("number", models.PositiveIntegerField()),
                ("has_failed", models.BooleanField()),
                ("size", models.PositiveIntegerField()),
                ("sealed", models.BinaryField()),
                (
                    "batch",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="results",
                        to="batches.batch",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("batch", "number"), name="one_result_for_a_line")
                ],
            },
        ),
    ]
