import django.db.models.deletion
import django.db.models.functions.comparison
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0012_providers_of_organisations"),
        ("scim", "0002_adopted_as"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.RemoveConstraint(
            model_name="resource",
            name="scim_name_once",
        ),
        migrations.AddField(
            model_name="resource",
            name="org",
            field=models.ForeignKey(
                blank=True,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="accounts.organisation",
            ),
        ),
        migrations.AddConstraint(
            model_name="resource",
            constraint=models.UniqueConstraint(
                models.F("folded_name"),
                models.F("kind"),
                django.db.models.functions.comparison.Coalesce("org", 0),
                name="scim_name_once_in_org",
            ),
        ),
    ]
