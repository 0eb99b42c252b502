"""Names LiteLLM's users, and finds their roles."""

from collections.abc import Iterator
from itertools import chain, count

from accounts.models.user_names import is_user_name
from accounts.roles import Role
from llmflow.core.spelling import composed, fold
from llmflow.importers.litellm.database import Row, Tables, mapping, mappings
from llmflow.importers.report import Report
from llmflow.importers.wanted import WantedRole

# The user that stands for LiteLLM's master key.
MASTER = "default_user_id"
GATEWAY_ROLES = {"proxy_admin": Role.PROXY_ADMIN.value, "proxy_admin_viewer": Role.PROXY_VIEWER.value}
READERS = {"proxy_admin_viewer", "internal_user_viewer"}


class People:
    def __init__(self, tables: Tables, key_owners: set[str], report: Report) -> None:
        self._report = report
        self.rows = {row["user_id"]: row for row in tables["UserTable"]}
        # LiteLLM serves a key whose user has no row.
        self.rows |= {id_: {"user_id": id_} for id_ in sorted(key_owners - self.rows.keys())}
        if MASTER not in key_owners:
            self.rows.pop(MASTER, None)
        self._by_address: dict[str, list[str]] = {}
        self.names: dict[str, str] = {}
        taken: set[str] = set()
        for id_, row in self.rows.items():
            address = composed((row.get("user_email") or "").strip())
            self._by_address.setdefault(fold(address), []).append(id_)
            choices = chain([address, id_], (f"litellm-user-{number}" for number in count(1)))
            self.names[id_] = next(name for name in choices if is_user_name(name) and fold(name) not in taken)
            taken.add(fold(self.names[id_]))
            if address and self.names[id_] != address:
                report.note(
                    "People whose address is another's or is not allowed", f"{address} is {self.names[id_]}"
                )

    def is_inactive(self, id_: str) -> bool:
        return mapping(self.rows[id_].get("metadata")).get("scim_active") is False

    def gateway_roles(self) -> Iterator[WantedRole]:
        for id_, row in self.rows.items():
            if self.is_inactive(id_):
                self._report.note("People whom SCIM deactivated, who get no role", self.names[id_])
            elif id_ != MASTER and (role := GATEWAY_ROLES.get(row.get("user_role") or "")):
                yield WantedRole(id_, role)

    def org_roles(self, membership: Row, org: str) -> Iterator[WantedRole]:
        if membership.get("user_role") == "org_admin" and self._may_act(membership["user_id"]):
            yield WantedRole(membership["user_id"], Role.ORG_ADMIN.value, org=org)

    def team_roles(self, row: Row, team: str) -> Iterator[WantedRole]:
        for member in mappings(row.get("members_with_roles")):
            address = member.get("user_email") or ""
            found = (
                [member["user_id"]]
                if member.get("user_id")
                else address and self._by_address.get(fold(address))
            )
            if not found or len(found) > 1 or found[0] not in self.rows:
                if found != [MASTER]:
                    self._report.note(
                        "Members who are not exactly one user", address or member.get("user_id")
                    )
            elif self._may_act(found[0]):
                role = Role.TEAM_ADMIN if member.get("role") == "admin" else Role.MEMBER
                yield WantedRole(found[0], role.value, team=team)

    def _may_act(self, id_: str) -> bool:
        if id_ == MASTER or id_ not in self.rows or self.is_inactive(id_):
            return False
        if self.rows[id_].get("user_role") in READERS:
            # Here a member can make keys and a viewer reads the whole team, and they could do neither.
            self._report.note("Viewers, who get no role in their team or organisation", self.names[id_])
            return False
        return True
