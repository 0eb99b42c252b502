"""Notes who else could have a secret. Of existing ones, only those that went to Vault can be told apart."""

from typing import Any

from django.db import migrations, models

UNKNOWN_HOLDERS = 0


def holders() -> "models.JSONField[Any, Any]":
    return models.JSONField(blank=True, db_default=models.Value([], models.JSONField()), default=list)


def mark_secrets_in_vault(apps: Any, schema_editor: Any) -> None:
    def rows(model: str) -> Any:
        return apps.get_model("accounts", model).objects.using(schema_editor.connection.alias)

    scheduled: set[str] = set()
    # For each key, whether its secret went to Vault, and whether the one before did.
    in_vault: dict[str, tuple[bool, bool]] = {}
    entries = rows("AuditEntry").filter(action__in=["key.rotation_scheduled", "key.rotated"])
    for entry in entries.order_by("number").iterator():
        if entry.action == "key.rotated":
            is_sent = entry.target in scheduled or entry.surface == "system"
            in_vault[entry.target] = is_sent, in_vault.get(entry.target, (False,))[0]
        elif entry.after:
            scheduled.add(entry.target)
        else:
            scheduled.discard(entry.target)
    for key_id, secrets in in_vault.items():
        if any(secrets):
            present, previous = ([UNKNOWN_HOLDERS] if is_sent else [] for is_sent in secrets)
            key = rows("Key").filter(pk=key_id)
            key.update(secret_shared_with=present, previous_secret_shared_with=previous)


class Migration(migrations.Migration):
    dependencies = [("accounts", "0019_imported_items")]

    operations = [
        migrations.AddField("admintoken", "shared_with", holders()),
        migrations.AddField("key", "secret_shared_with", holders()),
        migrations.AddField("key", "previous_secret_shared_with", holders()),
        migrations.RunPython(mark_secrets_in_vault, migrations.RunPython.noop),
    ]
