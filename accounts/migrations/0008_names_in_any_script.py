"""No row changes. Every name so far is ASCII without spaces, so its lower case is its folded form."""

from django.db import migrations, models
from django.db.models.functions import Coalesce, Lower

from accounts.models import user_names


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0007_unproven_names"),
    ]

    operations = [
        migrations.RemoveConstraint(model_name="user", name="user_name_any_case"),
        migrations.AddField(
            model_name="user",
            name="folded_name",
            field=user_names.FoldedNameField(blank=True, editable=False, max_length=256, null=True),
        ),
        migrations.AlterField(
            model_name="user",
            name="name",
            field=models.CharField(max_length=128, unique=True, validators=[user_names.validate_user_name]),
        ),
        migrations.AddConstraint(
            model_name="user",
            constraint=models.UniqueConstraint(
                Coalesce("folded_name", Lower("name")), name="user_name_any_spelling"
            ),
        ),
    ]
