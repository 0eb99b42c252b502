from typing import Any

from django.core.exceptions import ValidationError

from accounts import audit, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Organisation, RoleBinding, Team, User
from accounts.roles import Role
from accounts.services import cascade
from accounts.services.base import check_active, conflict, locked_transaction

MANUAL = RoleBinding.Source.MANUAL


def grant_role(
    actor: Actor, user: User, role: str, scope: Organisation | Team | None = None, *, source: str = MANUAL
) -> RoleBinding:
    """Without a scope, the role is on the whole gateway. Granting it twice is harmless."""
    with locked_transaction(user, scope):
        _check(actor, role, scope, source, "grant")
        check_active(scope)
        if user.disabled_at:
            raise ValidationError({"user": f"{user} is disabled."})
        binding, created = user.bindings.get_or_create(role=role, source=source, **_columns(scope))
        if created:
            after = {"role": role, "source": source}
            audit.record(actor, "user.role_granted", user, within=scope, after=after)
            announce(Change("user", str(user.pk)))
    return binding


def remove_role(
    actor: Actor, user: User, role: str, scope: Organisation | Team | None = None, *, source: str = MANUAL
) -> None:
    """Removing a role that the person does not have is harmless."""
    with locked_transaction(scope):
        _check(actor, role, scope, source, "remove")
        held = user.bindings.filter(role=role, **_columns(scope))
        if source == MANUAL and held.exists() and not held.filter(source=MANUAL).exists():
            raise conflict("role", "The identity provider granted this role. Remove it from the group there.")
        cascade.remove_roles(actor, held.filter(source=source))


def _check(actor: Actor, role: str, scope: Organisation | Team | None, source: str, verb: str) -> None:
    if role not in Role.values:
        raise ValidationError({"role": f"Use one of: {', '.join(Role.values)}."})
    where = scope or "the whole gateway"
    if role not in rights.roles_on(scope):
        fitting = ", ".join(rights.roles_on(scope))
        raise ValidationError({"role": f"The roles on {where} are {fitting}. Check org and team."})
    rights.require(rights.may_grant(actor, role, scope, source), f"{verb} {role} on {where}")


def _columns(scope: Organisation | Team | None) -> dict[str, Any]:
    return {"org": None, "team": scope} if isinstance(scope, Team) else {"org": scope, "team": None}
