"""The roles that exist, and what they let their holder read."""

from dataclasses import dataclass
from typing import NamedTuple

from django.db import models


class Role(models.TextChoices):
    PROXY_ADMIN = "proxy_admin", "Gateway admin"
    PROXY_VIEWER = "proxy_viewer", "Gateway viewer"
    ORG_ADMIN = "org_admin", "Organisation admin"
    TEAM_ADMIN = "team_admin", "Team admin"
    MEMBER = "member", "Member"
    VIEWER = "viewer", "Viewer"


class ScopedRole(NamedTuple):
    """A role on one organisation, on one team or, with neither, on the whole gateway."""

    role: str
    org: str = ""
    team: str = ""


@dataclass(frozen=True)
class RoleHolder:
    """The part of an `Actor` that decides what they may read. It names no model, so models can import it."""

    roles: frozenset[ScopedRole]
    user_id: int | None

    @property
    def sees_everything(self) -> bool:
        return ScopedRole(Role.PROXY_ADMIN) in self.roles or ScopedRole(Role.PROXY_VIEWER) in self.roles

    def orgs_as(self, *roles: str) -> set[str]:
        return {org for role, org, _ in self.roles if org and role in roles}

    def teams_as(self, *roles: str) -> set[str]:
        return {team for role, _, team in self.roles if team and role in roles}

    @property
    def readable_orgs(self) -> set[str]:
        """Organisations in which a role lets them read everything. Check `sees_everything` first."""
        return self.orgs_as(Role.ORG_ADMIN, Role.VIEWER)

    @property
    def readable_teams(self) -> set[str]:
        """Teams in which a role lets them read everything. A member reads only what is their own."""
        return self.teams_as(Role.TEAM_ADMIN, Role.VIEWER)
