"""Roles as lists show them: stored ones and those from a provider's groups, each with its source."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from django.db.models import Q, QuerySet

from accounts import held_roles, rights
from accounts.actor import Actor
from accounts.models import Key, Organisation, ProviderGroups, RoleBinding, Team, User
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

    @property
    def from_group(self) -> bool:
        return self.source == GROUP

    def __str__(self) -> str:
        return f"{self.role} on {self.scope or 'the gateway'}"


def roles_in(actor: Actor, scope: Organisation | Team, people: QuerySet[User]) -> list[RoleRow]:
    stored = RoleBinding.objects.filter(Q((scope.kind, scope)), user__in=people)
    from_groups = [row for row in _from_groups(actor, people) if row.scope == scope]
    return _sorted([*_stored(actor, stored), *from_groups])


def roles_of(actor: Actor, *users: User) -> list[RoleRow]:
    people = User.objects.filter(pk__in=[user.pk for user in users])
    return _sorted(
        [*_stored(actor, RoleBinding.objects.filter(user__in=people)), *_from_groups(actor, people)]
    )


def count_people(actor: Actor, teams: Sequence[Team]) -> Counter[int]:
    """By the team's primary key, each person once."""
    stored = RoleBinding.objects.visible_to(actor).in_force().filter(team__in=teams)
    pairs = set(stored.values_list("team", "user"))
    from_groups = _from_groups(actor, User.objects.all())
    pairs |= {(row.scope.pk, row.user.pk) for row in from_groups if row.scope and row.scope in teams}
    return Counter(team for team, _ in pairs)


def membership_end(key: Key) -> datetime | None:
    """When the last of its owner's roles that allow the key will end, if all of them will."""
    if not (key.owner and key.required_access):
        return None
    team, held = key.team, held_roles.roles_held([key.owner.pk])[key.owner.pk]
    enough = [role for role in held if role.access_to(team.org.name, team.name) >= key.required_access]
    ending = key.owner.bindings.filter(team=team, role__in=[role.scoped.role for role in enough])
    ends = [end for end in ending.in_force().values_list("ends_at", flat=True) if end]
    return max(ends) if ends and len(ends) == len(enough) else None


def _stored(actor: Actor, bindings: QuerySet[RoleBinding]) -> Iterable[RoleRow]:
    visible = bindings & RoleBinding.objects.visible_to(actor).in_force()
    for held in visible.select_related("user", "org", "team__org"):
        may_change = held.source == held.Source.MANUAL and rights.may_grant(actor, held.role, held.scope)
        source, number = _SOURCES[held.source], held.pk if may_change else None
        yield RoleRow(held.user, Role(held.role), held.scope, source, held.ends_at, number)


def _from_groups(actor: Actor, people: QuerySet[User]) -> Iterable[RoleRow]:
    """The actor's own, and those on what the actor may read."""
    with_groups = ProviderGroups.objects.filter(user__in=people).values_list("user", flat=True)
    found = {
        (user, role.scoped)
        for user, held in held_roles.roles_held(with_groups).items()
        for role in held
        if role.lapses_at and not role.has_lapsed
    }
    if not found:
        return
    orgs = Organisation.objects.filter(name__in={role.org for _, role in found}, disabled_at=None)
    teams = Team.objects.filter(name__in={role.team for _, role in found}, disabled_at=None)
    scopes: dict[tuple[str, str], Organisation | Team | None] = {("", ""): None}
    scopes |= {(org.name, ""): org for org in orgs}
    scopes |= {("", team.name): team for team in teams}
    readable = {*orgs.readable_by(actor), *teams.readable_by(actor)}
    users = User.objects.in_bulk({user for user, _ in found})
    for user, (role, org, team) in found:
        is_visible = actor.sees_everything or user == actor.user_id or scopes.get((org, team)) in readable
        if is_visible and (org, team) in scopes:
            yield RoleRow(users[user], Role(role), scopes[org, team], GROUP)


def _sorted(rows: list[RoleRow]) -> list[RoleRow]:
    return sorted(rows, key=lambda row: (row.user.name, str(row.scope or ""), row.role, row.source))
