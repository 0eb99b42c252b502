import django.db.models.deletion
import django.db.models.functions.comparison
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0011_bounds_from_the_audit_log"),
    ]

    operations = [
        migrations.RemoveConstraint(
            model_name="providergroups",
            name="groups_once_for_a_source",
        ),
        migrations.AddField(
            model_name="providergroups",
            name="org",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="+",
                to="accounts.organisation",
            ),
        ),
        migrations.AddField(
            model_name="user",
            name="home_org",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="people",
                to="accounts.organisation",
            ),
        ),
        migrations.AddConstraint(
            model_name="providergroups",
            constraint=models.UniqueConstraint(
                models.F("user"),
                models.F("source"),
                django.db.models.functions.comparison.Coalesce("org", 0),
                name="groups_once_for_a_provider",
            ),
        ),
    ]
