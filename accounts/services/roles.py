from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.core.exceptions import ValidationError
from django.utils import timezone

from accounts import audit, held_roles, provider_blocks, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Organisation, RoleBinding, Team, User
from accounts.roles import Role
from accounts.services import cascade, people, suspension
from accounts.services.base import check_active, check_not_offboarded, conflict, locked_as

MANUAL = RoleBinding.Source.MANUAL


def grant_role(
    actor: Actor,
    user: User,
    role: str,
    scope: Organisation | Team | None = None,
    *,
    source: str = MANUAL,
    ends_at: datetime | None = None,
) -> RoleBinding:
    """Without a scope, the role is on the whole gateway. Granting it twice changes nothing."""
    with locked_as(actor, user, scope) as actor:
        _check(actor, role, scope, source, "grant")
        check_terms(actor, role, scope, ends_at)
        if user.disabled_at:
            raise ValidationError({"user": f"{user} is disabled."})
        check_not_offboarded("user", [user], scope)
        people.check_names_are_proven("user", [user])
        if problem := provider_problem(user, scope):
            raise conflict("user", problem)
        cascade.remove_roles(
            actor, user.bindings.filter(ends_at__lte=timezone.now(), role=role, **columns_of(scope))
        )
        binding, created = user.bindings.get_or_create(
            role=role, source=source, **columns_of(scope), defaults={"ends_at": ends_at}
        )
        if created:
            audit.record(actor, "user.role_granted", user, within=scope, after=_state(role, source, ends_at))
            announce(Change("user", str(user.pk)))
            suspension.recheck_keys(actor, user)
    return binding


def grant_to_all(
    actor: Actor,
    users: Sequence[User],
    role: str,
    scope: Organisation | Team,
    ends_at: datetime | None = None,
) -> None:
    """Call it under the lock, for people who are who was meant. It takes a few queries in all.

    Without `ends_at`, those who have the role keep the end that it has.
    """
    check_terms(actor, role, scope, ends_at)
    check_not_offboarded("user", users, scope)
    columns = {"role": role, "source": MANUAL, **columns_of(scope)}
    held = RoleBinding.objects.filter(user__in=users, **columns)
    cascade.remove_roles(actor, held.filter(ends_at__lte=timezone.now()))
    ends = dict(held.values_list("user", "ends_at"))
    if ends_at:
        held.update(ends_at=ends_at)
    added = [user for user in users if user.pk not in ends]
    RoleBinding.objects.bulk_create(RoleBinding(user=user, ends_at=ends_at, **columns) for user in added)
    events = [
        audit.Event("user.role_granted", user, scope, after=_state(role, MANUAL, ends_at)) for user in added
    ]
    events += [
        audit.Event(
            "user.role_changed", user, scope, *(_state(role, MANUAL, end) for end in (ends[user.pk], ends_at))
        )
        for user in users
        if ends_at and ends.get(user.pk, ends_at) != ends_at
    ]
    audit.record_all(actor, events)
    for user in users:
        announce(Change("user", str(user.pk)))
    suspension.recheck_keys(actor, *added)


def change_role(actor: Actor, binding: RoleBinding, **changes: Any) -> None:
    """Changes the `role` or the `ends_at` of a role that was granted by hand. None removes the end."""
    user, scope = binding.user, binding.scope
    with locked_as(actor, user, scope) as actor:
        if not RoleBinding.objects.filter(pk=binding.pk, source=MANUAL).exists():
            raise conflict("role", "This role has just been removed.")
        binding.refresh_from_db(fields=["role", "ends_at"])
        _check(actor, binding.role, scope, MANUAL, "change")
        role, ends_at = changes.get("role", binding.role), changes.get("ends_at", binding.ends_at)
        if (role, ends_at) == (binding.role, binding.ends_at):
            return
        check_terms(actor, role, scope, ends_at)
        if role != binding.role:
            if user.bindings.filter(role=role, source=MANUAL, **columns_of(scope)).exists():
                raise conflict("role", f"{user} has that role too. Remove this one instead.")
            if role in held_roles.ADMIN_ROLES:
                people.check_names_are_proven("role", [user])
        before = _state(binding.role, MANUAL, binding.ends_at)
        binding.role, binding.ends_at = role, ends_at
        binding.save(update_fields=["role", "ends_at"])
        audit.record(
            actor, "user.role_changed", user, within=scope, before=before, after=_state(role, MANUAL, ends_at)
        )
        announce(Change("user", str(user.pk)))
        suspension.recheck_keys(actor, user)


def remove_role(
    actor: Actor, user: User, role: str, scope: Organisation | Team | None = None, *, source: str = MANUAL
) -> None:
    """Suspends the person's keys that needed the role. Removing one that they do not have is harmless."""
    with locked_as(actor, scope) as actor:
        _check(actor, role, scope, source, "remove")
        held = user.bindings.filter(role=role, **columns_of(scope))
        if source == MANUAL and held.exists() and not held.filter(source=MANUAL).exists():
            raise conflict("role", "The identity provider granted this role. Remove it from the group there.")
        if cascade.remove_roles(actor, held.filter(source=source)):
            announce(Change("user", str(user.pk)))
            suspension.recheck_keys(actor, user)


def check_terms(actor: Actor, role: str, scope: Organisation | Team | None, ends_at: datetime | None) -> None:
    """Whether the actor may grant the role by hand, with that end."""
    _check(actor, role, scope, MANUAL, "grant")
    check_active(scope)
    if ends_at and not isinstance(scope, Team):
        raise ValidationError({"ends_at": "Only a role in a team can have an end."})
    if ends_at and ends_at <= timezone.now():
        raise ValidationError({"ends_at": "This has passed already."})


def provider_problem(user: User, scope: Organisation | Team | None) -> str:
    """Why the person may have no role on the scope, if their provider would gain it over others' people."""
    if isinstance(scope, Team) or not (home := user.home_org) or home == scope:
        return ""
    # Disabling an organisation leaves the admin tokens that were made through its provider.
    if not (home.disabled or provider_blocks.has_provider(home)):
        return ""
    return (
        f"The identity provider of {home} can sign in as {user}, so it would gain this role too. "
        f"Give roles on {scope or 'the whole gateway'} to a separate account."
    )


def _state(role: str, source: str, ends_at: datetime | None) -> dict[str, Any]:
    return {"role": role, "source": source} | ({"ends_at": ends_at} if ends_at else {})


def _check(actor: Actor, role: str, scope: Organisation | Team | None, source: str, verb: str) -> None:
    if role not in Role.values:
        raise ValidationError({"role": f"Use one of: {', '.join(Role.values)}."})
    where = scope or "the whole gateway"
    if role not in rights.roles_on(scope):
        fitting = ", ".join(rights.roles_on(scope))
        raise ValidationError({"role": f"The roles on {where} are {fitting}. Check org and team."})
    rights.require(rights.may_grant(actor, role, scope, source), f"{verb} {role} on {where}")


def columns_of(scope: Organisation | Team | None) -> dict[str, Any]:
    return {"org": None, "team": scope} if isinstance(scope, Team) else {"org": scope, "team": None}
