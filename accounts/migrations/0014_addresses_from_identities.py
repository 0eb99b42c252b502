"""Gives each person the address that their provider last verified."""

from typing import Any

from django.db import migrations


def fill_in(apps: Any, schema_editor: Any) -> None:
    database, address = schema_editor.connection.alias, apps.get_model("accounts", "Address")
    verified = apps.get_model("identity", "Identity").objects.using(database).exclude(address="")
    latest = dict(verified.order_by("pk").values_list("user", "address"))
    rows = [address(user_id=user, address=text, source="provider") for user, text in latest.items()]
    address.objects.using(database).bulk_create(rows, batch_size=500)


class Migration(migrations.Migration):
    dependencies = [("accounts", "0013_invitations"), ("identity", "0004_access_that_ends")]

    operations = [migrations.RunPython(fill_in, migrations.RunPython.noop)]
