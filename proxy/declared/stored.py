"""What the database holds under the names that a file may add, drop or change.

`check-config` reads this before an upgrade's migrations have run. So it asks only for columns that every
release has, and never for whole rows.
"""

from collections.abc import Collection
from typing import Any

from django.db import connection
from django.db.models import Count, QuerySet

from accounts.models import AuditEntry, Key, Organisation, Project, RoleBinding, Team, User
from accounts.models.names import KINDS, NO_RENAMES, Declaration, Names
from accounts.scim.models import Resource
from budgets.models import Budget, Span, TeamRollup
from llmflow.core.db.migrations import existing_columns
from proxy.declared.values import Values

# Who the audit log says made the changes that the file asked for.
ACTOR_NAME, SURFACE = "configuration", "system"


class Stored:
    def __init__(self) -> None:
        is_migrated = Declaration._meta.db_table in connection.introspection.table_names()
        self.names = Names.load() if is_migrated else NO_RENAMES
        last = self._rows(Declaration).first() if is_migrated else None
        # None until a file has been loaded by a version that keeps them.
        self.values: Values | None = last.values if last else None
        self.orgs: set[str] = set(self._rows(Organisation).values_list("name", flat=True))
        self.org_of_team: dict[str, str] = dict(self._rows(Team).values_list("name", "org__name"))
        self._model_lists = dict(self._rows(Team).values_list("name", "allowed_models"))
        declared = self.values or self._once_declared()
        self.declared = {kind: {self.names.current(kind, name) for name in declared[kind]} for kind in KINDS}

    def exists(self, kind: str, name: str) -> bool:
        if kind in ("org", "team"):
            return name in (self.orgs if kind == "org" else self.org_of_team)
        return name in self.declared[kind] or bool(self.holdings(kind, name)) or self.has_usage(kind, name)

    def is_disabled(self, kind: str, name: str) -> bool:
        table = {"org": Organisation, "team": Team}.get(kind)
        return table is not None and self._rows(table, name=name, disabled_at__isnull=False).exists()

    def holdings(self, kind: str, name: str) -> list[str]:
        """In words, what is tied to the name, apart from its usage."""
        found: dict[str, object] = {}
        if kind == "model":
            found["budgets"] = self._rows(Budget, model=name).exists()
            found["place in teams' lists"] = any(name in models for models in self._model_lists.values())
            if "allowed_models" in existing_columns(Key._meta.db_table):
                keys = self._rows(Key, revoked_at=None).exclude(allowed_models=[])
                lists = keys.values_list("allowed_models", flat=True)
                found["place in keys' lists"] = any(name in models for models in lists)
        elif kind != "pool":
            account, tied = self._rows(Team if kind == "team" else Organisation, name=name), f"{kind}__name"
            if kind == "team":
                found["keys"] = self._rows(Key, team__name=name).exists()
                found["projects"] = self._rows(Project, team__name=name).exists()
                found["list of models"] = self._model_lists.get(name)
                found["member limits"] = account.values_list("member_limits", flat=True).first()
            elif "home_org_id" in existing_columns(User._meta.db_table):
                found["people"] = self._rows(User, home_org__name=name).exists()
                found["SCIM groups"] = self._rows(Resource, org__name=name, person=None).exists()
            found["budgets"] = self._rows(Budget, **{tied: name}).exists()
            found["allowlist"] = account.values_list("allowlist", flat=True).first()
            found["roles"] = self._rows(RoleBinding, **{tied: name}).exists()
        return [what for what, is_held in found.items() if is_held]

    def teams_of(self, org: str) -> set[str]:
        return {team for team, home in self.org_of_team.items() if home == org}

    def has_usage(self, kind: str, name: str) -> bool:
        names = self.names.every(kind, name)
        return self._rows(TeamRollup, span=Span.MONTH, **{f"{kind}__in": names}).exists()

    def scope_with_budgets_on(self, models: Collection[str]) -> str | None:
        """A scope that has budgets with one label for more than one of these models."""
        # A file may be checked against a database that has not been migrated yet.
        with connection.cursor() as cursor:
            columns = connection.introspection.get_table_description(cursor, Budget._meta.db_table)
        identity = [column.name for column in columns if column.name in ("scope", "label")]
        budgets = self._rows(Budget, model__in=models).values_list(*identity, named=True)
        twice = budgets.annotate(budgets=Count("pk")).filter(budgets__gt=1).order_by("scope").first()
        return twice.scope if twice else None

    def _once_declared(self) -> dict[str, set[str]]:
        """For a database that does not hold the last file's values, as far as its other tables tell."""
        entries = self._rows(AuditEntry, actor=ACTOR_NAME, surface=SURFACE, actor_id=None)
        orgs, teams = (
            set(entries.filter(action__startswith=f"{kind}.").values_list("target", flat=True))
            for kind in ("org", "team")
        )
        # An organisation that an admin created was declared too, if the file gave it a team.
        orgs |= {self.org_of_team[self.names.current("team", team)] for team in teams}
        # Nothing tells the last file's models and pools from retired ones, and an unchanged file must start.
        return {"org": orgs, "team": teams, "model": set(), "pool": set()}

    def _rows(self, table: Any, **where: Any) -> QuerySet[Any]:
        rows: QuerySet[Any] = table.objects.filter(**where)
        return rows
