from django.db import migrations, models

import accounts.models.tree


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0008_names_in_any_script"),
    ]

    operations = [
        migrations.AlterField(
            model_name="organisation",
            name="name",
            field=models.CharField(
                max_length=64, unique=True, validators=[accounts.models.tree.validate_name]
            ),
        ),
        migrations.AlterField(
            model_name="project",
            name="name",
            field=models.CharField(max_length=64, validators=[accounts.models.tree.validate_name]),
        ),
        migrations.AlterField(
            model_name="team",
            name="name",
            field=models.CharField(
                max_length=64, unique=True, validators=[accounts.models.tree.validate_name]
            ),
        ),
    ]
