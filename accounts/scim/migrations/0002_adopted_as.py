from typing import Any

from django.db import migrations, models


def mark_adopted(apps: Any, schema_editor: Any) -> None:
    """A push took over an existing person if the audit log shows none created by the same request."""
    entries = apps.get_model("accounts", "AuditEntry").objects.filter(surface="scim")
    resources = apps.get_model("scim", "Resource").objects
    created = set(entries.filter(action="user.created").values_list("request_id", "target"))
    pushes = entries.filter(action="user.provisioned").values_list("request_id", "target", "after")
    for request_id, name, after in pushes:
        if (request_id, name) not in created:
            resources.filter(scim_id=after["scim_id"]).update(adopted_as=name)


class Migration(migrations.Migration):
    dependencies = [("scim", "0001_initial"), ("accounts", "0001_initial")]

    operations = [
        migrations.AddField("resource", "adopted_as", models.CharField(blank=True, max_length=128)),
        migrations.RunPython(mark_adopted, migrations.RunPython.noop),
    ]
