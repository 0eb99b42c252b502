"""Who is acting, and what their roles allow."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from django.core.exceptions import PermissionDenied
from django.db import models

if TYPE_CHECKING:
    from accounts.models import Organisation, Team, User


class Role(models.TextChoices):
    PROXY_ADMIN = "proxy_admin", "Gateway admin"
    PROXY_VIEWER = "proxy_viewer", "Gateway viewer"
    ORG_ADMIN = "org_admin", "Organisation admin"
    TEAM_ADMIN = "team_admin", "Team admin"
    MEMBER = "member", "Member"
    VIEWER = "viewer", "Viewer"


class Grant(NamedTuple):
    """A role on one organisation, on one team or, with neither, on the whole gateway."""

    role: str
    org: str = ""
    team: str = ""


@dataclass(frozen=True)
class Actor:
    """Built anew for each request, so that a change of role applies to the next one."""

    name: str
    grants: frozenset[Grant]
    user: "User | None" = None
    # For the audit log: "api", "console", "scim", "command" or "system", and the request's ID.
    surface: str = "api"
    request_id: str = ""

    @classmethod
    def operator(cls, name: str = "operator", surface: str = "command", request_id: str = "") -> "Actor":
        """Someone with every right and no account: the master key, a command, or the gateway itself."""
        return cls(name, frozenset({Grant(Role.PROXY_ADMIN)}), None, surface, request_id)

    @classmethod
    def for_user(cls, user: "User", surface: str = "api", request_id: str = "") -> "Actor":
        bindings = user.bindings.values_list("role", "org__name", "team__name")
        grants = frozenset(Grant(role, org or "", team or "") for role, org, team in bindings)
        return cls(user.name, grants, user, surface, request_id)

    @property
    def is_proxy_admin(self) -> bool:
        return Grant(Role.PROXY_ADMIN) in self.grants

    @property
    def sees_everything(self) -> bool:
        return self.is_proxy_admin or Grant(Role.PROXY_VIEWER) in self.grants

    def orgs_as(self, *roles: str) -> set[str]:
        return {grant.org for grant in self.grants if grant.org and grant.role in roles}

    def teams_as(self, *roles: str) -> set[str]:
        return {grant.team for grant in self.grants if grant.team and grant.role in roles}

    @property
    def readable_orgs(self) -> set[str]:
        """Organisations in which everything may be read, short of `sees_everything`."""
        return self.orgs_as(Role.ORG_ADMIN, Role.VIEWER)

    @property
    def readable_teams(self) -> set[str]:
        """Teams in which everything may be read. A member reads only what is their own."""
        return self.teams_as(Role.TEAM_ADMIN, Role.VIEWER)

    def administers_org(self, org: "Organisation") -> bool:
        return self.is_proxy_admin or Grant(Role.ORG_ADMIN, org=org.name) in self.grants

    def administers_team(self, team: "Team") -> bool:
        return Grant(Role.TEAM_ADMIN, team=team.name) in self.grants or self.administers_org(team.org)

    def is_member_of(self, team: "Team") -> bool:
        return Grant(Role.MEMBER, team=team.name) in self.grants


def require(allowed: bool, action: str) -> None:
    if not allowed:
        raise PermissionDenied(f"You may not {action}.")
