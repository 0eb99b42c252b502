"""Makes each allowlist, model list and members' limit bind those below the admin who set it last."""

from typing import Any

from django.db import migrations

ORG, GATEWAY = "3", "4"
# Action -> the model, and the column that it sets.
ACTIONS = {
    "org.allowlist_set": ("Organisation", "allowlist"),
    "team.allowlist_set": ("Team", "allowlist"),
    "key.allowlist_set": ("Key", "allowlist"),
    "team.models_set": ("Team", "allowed_models"),
    "team.member_limits_set": ("Team", "member_limits"),
}


def fill_in(apps: Any, schema_editor: Any) -> None:
    def rows(model: str) -> Any:
        return apps.get_model("accounts", model).objects.using(schema_editor.connection.alias)

    current = {(row.kind, row.former): row.current for row in rows("Rename")}
    entries = rows("AuditEntry").filter(action__in=ACTIONS).order_by("number")
    setters = {
        (action, current.get((action.partition(".")[0], target), target)): actor_id
        for action, target, actor_id in entries.values_list("action", "target", "actor_id")
    }
    admins = set(rows("RoleBinding").filter(team=None).values_list("user", "role", "org"))
    for (action, target), actor_id in setters.items():
        model, column = ACTIONS[action]
        holder = rows(model).filter(**{"pk" if model == "Key" else "name": target}).first()
        if holder and (value := getattr(holder, column)) and (level := _level(actor_id, holder, admins)):
            settings = value if column == "member_limits" else {column.removeprefix("allowed_"): value}
            holder.bounds |= {name: {level: most} for name, most in settings.items() if most}
            holder.save(update_fields=["bounds"])


def _level(actor_id: int | None, holder: Any, admins: set[Any]) -> str | None:
    if actor_id is None or (actor_id, "proxy_admin", None) in admins:
        return GATEWAY
    org_id = getattr(getattr(holder, "team", holder), "org_id", holder.pk)
    return ORG if (actor_id, "org_admin", org_id) in admins else None


class Migration(migrations.Migration):
    dependencies = [("accounts", "0010_bounds")]

    operations = [migrations.RunPython(fill_in, migrations.RunPython.noop)]
