"""Roles as lists show them: stored ones and those from a provider's groups, each with its source."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import NamedTuple

from django.db.models import Q, QuerySet

from accounts import held_roles, rights
from accounts.actor import Actor
from accounts.models import Organisation, ProviderGroups, RoleBinding, Team, User
from accounts.roles import Role

_SOURCES: dict[str, str] = {RoleBinding.Source.MANUAL: "an admin", RoleBinding.Source.SCIM: "a SCIM group"}
GROUP = "a group at their provider"


class RoleRow(NamedTuple):
    user: User
    role: Role
    scope: Organisation | Team | None
    source: str
    ends_at: datetime | None = None
    # Set if the actor may change or remove it.
    number: int | None = None
    # For a role from a group: when it stops counting, unless the provider names the group again.
    lapses_at: datetime | None = None

    def __str__(self) -> str:
        return f"{self.role} on {self.scope or 'the gateway'}"


def roles_in(actor: Actor, scope: Organisation | Team, people: QuerySet[User]) -> list[RoleRow]:
    stored = RoleBinding.objects.filter(Q((scope.kind, scope)), user__in=people)
    is_readable = type(scope).objects.readable_by(actor).filter(pk=scope.pk).exists()
    others = people if is_readable else people.filter(pk=actor.user_id or 0)
    scopes = {(scope.name, "") if isinstance(scope, Organisation) else ("", scope.name): scope}
    return _sorted([*_stored(actor, stored), *_from_groups(others, scopes)])


def roles_of(actor: Actor, user: User) -> list[RoleRow]:
    held = [role.scoped for role in held_roles.roles_held([user.pk])[user.pk] if role.lapses_at]
    orgs = Organisation.objects.filter(name__in=[role.org for role in held])
    teams = Team.objects.filter(name__in=[role.team for role in held])
    scopes: dict[tuple[str, str], Organisation | Team | None] = {}
    if actor.sees_everything or actor.user == user:
        scopes["", ""] = None
    else:
        orgs, teams = orgs.readable_by(actor), teams.readable_by(actor)
    scopes |= {(org.name, ""): org for org in orgs}
    scopes |= {("", team.name): team for team in teams}
    return _sorted(
        [*_stored(actor, user.bindings.all()), *_from_groups(User.objects.filter(pk=user.pk), scopes)]
    )


def _stored(actor: Actor, bindings: QuerySet[RoleBinding]) -> Iterable[RoleRow]:
    visible = bindings & RoleBinding.objects.visible_to(actor).in_force()
    for held in visible.select_related("user", "org", "team__org"):
        may_change = held.source == held.Source.MANUAL and rights.may_grant(actor, held.role, held.scope)
        source, number = _SOURCES[held.source], held.pk if may_change else None
        yield RoleRow(held.user, Role(held.role), held.scope, source, held.ends_at, number)


def _from_groups(
    people: QuerySet[User], scopes: Mapping[tuple[str, str], Organisation | Team | None]
) -> Iterable[RoleRow]:
    with_groups = ProviderGroups.objects.filter(user__in=people).values_list("user", flat=True)
    found = {
        (user, role.scoped): role.lapses_at
        for user, held in held_roles.roles_held(with_groups).items()
        for role in held
        if role.lapses_at and not role.has_lapsed and role.scoped[1:] in scopes
    }
    users = User.objects.in_bulk({user for user, _ in found})
    for (user, (role, org, team)), lapses_at in found.items():
        if not ((scope := scopes[org, team]) and scope.disabled):
            yield RoleRow(users[user], Role(role), scope, GROUP, lapses_at=lapses_at)


def _sorted(rows: list[RoleRow]) -> list[RoleRow]:
    return sorted(rows, key=lambda row: (row.user.name, str(row.scope or ""), row.role, row.source))
