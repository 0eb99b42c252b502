"""Makes each budget bind those below the admin who set it last."""

from typing import Any

from django.db import migrations

ORG, GATEWAY = "3", "4"


def fill_in(apps: Any, schema_editor: Any) -> None:
    def rows(model: str) -> Any:
        return apps.get_model(model).objects.using(schema_editor.connection.alias)

    entries = rows("accounts.AuditEntry").filter(action="budget.set").order_by("number")
    setters = dict(entries.values_list("target", "actor_id"))
    admins = set(rows("accounts.RoleBinding").filter(team=None).values_list("user", "role", "org"))
    bound = []
    for budget in rows("budgets.Budget").exclude(team=None).select_related("team", "user"):
        # One that has been renamed since it was set is not found, and binds once it is saved again.
        if (target := _name_in_log(budget)) not in setters:
            continue
        limit = {"period": budget.period, "max_cost": budget.max_cost}
        if (setter := setters[target]) is None or (setter, "proxy_admin", None) in admins:
            budget.bounds = {"limit": {GATEWAY: limit}}
        elif (setter, "org_admin", budget.team.org_id) in admins:
            budget.bounds = {"limit": {ORG: limit}}
        else:
            continue
        bound.append(budget)
    rows("budgets.Budget").bulk_update(bound, ["bounds"], batch_size=200)


def _name_in_log(budget: Any) -> str:
    name = f"{budget.team.name}/{budget.user.name}" if budget.user else budget.scope.partition(":")[2]
    return f"{budget.kind} {name}" + (f" on {budget.model}" if budget.model else "")


class Migration(migrations.Migration):
    dependencies = [("budgets", "0004_bounds"), ("accounts", "0011_bounds_from_the_audit_log")]

    operations = [migrations.RunPython(fill_in, migrations.RunPython.noop)]
