"""Who makes an admin request."""

from dataclasses import dataclass
from typing import Self

from accounts.models import User
from accounts.roles import Role, RoleHolder, ScopedRole


@dataclass(frozen=True)
class Actor(RoleHolder):
    """Built anew for each request, so that a change of role applies to the next one."""

    name: str
    user: User | None
    # For the audit log: "api", "console", "scim", "command" or "system", and the request's ID.
    surface: str
    request_id: str

    @classmethod
    def operator(cls, name: str = "operator", surface: str = "command", request_id: str = "") -> Self:
        """Someone with every right and no account: the master key, a command, or the gateway itself."""
        return cls(frozenset({ScopedRole(Role.PROXY_ADMIN)}), None, name, None, surface, request_id)

    @classmethod
    def for_user(cls, user: User, surface: str = "api", request_id: str = "") -> Self:
        bindings = user.bindings.values_list("role", "org__name", "team__name")
        roles = frozenset(ScopedRole(role, org or "", team or "") for role, org, team in bindings)
        return cls(roles, user.pk, user.name, user, surface, request_id)
