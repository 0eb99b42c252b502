"""Who makes an admin request."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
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
    # Gives the actor as they are now, or None if their access has ended. Unset if nothing can have changed.
    read_again: Callable[[], "Actor | None"] | None = field(default=None, compare=False, repr=False)
    # The IDs of others who could be acting under this name, since they have seen its link or token.
    shared_with: frozenset[int] = frozenset()

    @classmethod
    def operator(cls, name: str = "operator", surface: str = "command", request_id: str = "") -> Self:
        """Someone with every right and no account: the master key, a command, or the gateway itself."""
        return cls(frozenset({ScopedRole(Role.PROXY_ADMIN)}), None, name, None, surface, request_id)

    @classmethod
    def for_user(cls, user: User, surface: str = "api", request_id: str = "") -> Self:
        # A disabled account's roles are removed in batches, and count for nothing meanwhile.
        in_force = user.bindings.in_force().filter(org__disabled_at=None, team__disabled_at=None)
        bindings = in_force.values_list("role", "org__name", "team__name")
        roles = frozenset(ScopedRole(role, org or "", team or "") for role, org, team in bindings)
        read_again = partial(cls._if_active, user.pk, surface, request_id)
        return cls(roles, user.pk, user.name, user, surface, request_id, read_again)

    @classmethod
    def _if_active(cls, user_id: int, surface: str, request_id: str) -> Self | None:
        user = User.objects.get(pk=user_id)
        return None if user.disabled else cls.for_user(user, surface, request_id)
