import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0002_renames"),
    ]

    operations = [
        migrations.AddField(
            model_name="admintoken",
            name="created_by",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="tokens_made",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AddField(
            model_name="key",
            name="lapses_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="key",
            name="required_access",
            field=models.PositiveSmallIntegerField(
                choices=[(0, "Nothing"), (1, "Read"), (2, "Make Keys")], default=0
            ),
        ),
        migrations.AddField(
            model_name="key",
            name="previous_secret_given_to",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AddField(
            model_name="key",
            name="role_problem",
            field=models.CharField(
                blank=True,
                choices=[
                    ("", ""),
                    ("no_role", "Its owner lost their role in its team. It resumes when they regain one."),
                    (
                        "lapsed",
                        "Its owner has not signed in or used an access token for 90 days. It resumes when they do.",
                    ),
                ],
                max_length=16,
            ),
        ),
        migrations.AddField(
            model_name="key",
            name="secret_given_to",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AddField(
            model_name="key",
            name="suspended_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="key",
            name="suspended_by",
            field=models.PositiveSmallIntegerField(
                blank=True,
                choices=[
                    (1, "its owner"),
                    (2, "an admin of its team"),
                    (3, "an admin of its organisation"),
                    (4, "a gateway admin"),
                ],
                null=True,
            ),
        ),
        migrations.AddField(
            model_name="key",
            name="suspension_note",
            field=models.CharField(blank=True, max_length=200),
        ),
        migrations.CreateModel(
            name="ProviderGroups",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("source", models.CharField(choices=[("sso", "Sso"), ("jwt", "Jwt")], max_length=8)),
                ("claims", models.JSONField(blank=True, default=dict)),
                ("lapses_at", models.DateTimeField()),
                ("notice_given", models.BooleanField(default=False)),
                (
                    "team",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="accounts.team",
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="provider_groups",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("user", "source"), name="groups_once_for_a_source")
                ],
            },
        ),
    ]
