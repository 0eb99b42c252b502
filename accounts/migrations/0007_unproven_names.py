from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0006_rotation_seed"),
    ]

    operations = [
        migrations.AddField(
            model_name="user",
            name="name_is_unproven",
            field=models.BooleanField(db_default=False, default=False),
        ),
    ]
