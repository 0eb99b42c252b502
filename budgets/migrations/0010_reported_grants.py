from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("budgets", "0009_thresholds_of_alerts")]

    operations = [
        migrations.RemoveConstraint("scopespend", "one_scope_spend"),
        migrations.AddField(
            "scopespend",
            "reported_grant",
            models.CharField(blank=True, db_default="", default="", max_length=64),
        ),
        migrations.AddConstraint(
            "scopespend",
            models.UniqueConstraint(
                fields=("scope", "day", "model", "grant", "reported_grant"), name="one_scope_spend"
            ),
        ),
    ]
