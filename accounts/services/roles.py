from collections.abc import Sequence
from typing import Any

from django.core.exceptions import ValidationError

from accounts import audit, provider_blocks, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Organisation, RoleBinding, Team, User
from accounts.roles import Role
from accounts.services import cascade, people, suspension
from accounts.services.base import check_active, conflict, locked_as
from llmflow.core.spelling import are_alike, fold

MANUAL = RoleBinding.Source.MANUAL


def grant_role(
    actor: Actor, user: User, role: str, scope: Organisation | Team | None = None, *, source: str = MANUAL
) -> RoleBinding:
    """Without a scope, the role is on the whole gateway. Granting it twice is harmless."""
    with locked_as(actor, user, scope) as actor:
        _check(actor, role, scope, source, "grant")
        check_active(scope)
        if user.disabled_at:
            raise ValidationError({"user": f"{user} is disabled."})
        people.check_names_are_proven("user", [user])
        if scope is None and (home := user.home_org) and provider_blocks.has_provider(home):
            raise conflict(
                "user",
                f"The identity provider of {home} can sign in as {user}, so it would gain this role too. "
                "Give roles on the whole gateway to a separate account.",
            )
        binding, created = user.bindings.get_or_create(role=role, source=source, **_columns(scope))
        if created:
            after = {"role": role, "source": source}
            audit.record(actor, "user.role_granted", user, within=scope, after=after)
            announce(Change("user", str(user.pk)))
            suspension.recheck_keys(actor, user)
    return binding


def grant_to_all(actor: Actor, names: Sequence[str], role: str, scope: Organisation | Team) -> int:
    """Gives the role to all of the people or to none, in a few queries. Returns how many are new."""
    with locked_as(actor, scope) as actor:
        _check(actor, role, scope, MANUAL, "grant")
        check_active(scope)
        known = list(User.objects.named_any(names))
        if disabled := next((user for user in known if user.disabled_at), None):
            raise ValidationError({"user": f"{disabled} is disabled."})
        people.check_names_are_proven("user", known)
        taken = {fold(user.name): user for user in known}
        unknown: dict[str, str] = {}
        for name in names:
            if namesake := taken.get(fold(name)):
                people.check_is_meant("user", namesake, name)
            elif not are_alike(first := unknown.setdefault(fold(name), name), name):
                raise conflict("user", f"{first} and {name} count as one name here. Give only one of them.")
        created = people.create_users(actor, list(unknown.values())) if unknown else []
        columns = {"role": role, "source": MANUAL, **_columns(scope)}
        holders = set(RoleBinding.objects.filter(**columns).values_list("user", flat=True))
        added = [user for user in known + created if user.pk not in holders]
        RoleBinding.objects.bulk_create(RoleBinding(user=user, **columns) for user in added)
        after = {"role": role, "source": MANUAL}
        audit.record_all(
            actor, [audit.Event("user.role_granted", user, scope, after=after) for user in added]
        )
        suspension.recheck_keys(actor, *added)
    return len(created)


def remove_role(
    actor: Actor, user: User, role: str, scope: Organisation | Team | None = None, *, source: str = MANUAL
) -> None:
    """Suspends the person's keys that needed the role. Removing one that they do not have is harmless."""
    with locked_as(actor, scope) as actor:
        _check(actor, role, scope, source, "remove")
        held = user.bindings.filter(role=role, **_columns(scope))
        if source == MANUAL and held.exists() and not held.filter(source=MANUAL).exists():
            raise conflict("role", "The identity provider granted this role. Remove it from the group there.")
        if cascade.remove_roles(actor, held.filter(source=source)):
            announce(Change("user", str(user.pk)))
            suspension.recheck_keys(actor, user)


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
