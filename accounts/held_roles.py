"""The roles that people hold even while signed out, and whether those still allow their keys and tokens."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

from django.db.models import Exists, F, OuterRef, Q, QuerySet
from django.utils import timezone

from accounts import provider_blocks
from accounts.models import Organisation, ProviderGroups, RoleBinding, User
from accounts.models.keys import KeyQuerySet, RoleProblem, TeamAccess
from accounts.models.leavers import Barred
from accounts.roles import Role, ScopedRole
from llmflow.core import config
from llmflow.core.config.schema.identity import RoleMapping

ADMIN_ROLES = (Role.TEAM_ADMIN, Role.ORG_ADMIN, Role.PROXY_ADMIN)
# The most pairs of a person and a team that one query names.
MAX_FORMER_ADMINS = 200


class HeldRole(NamedTuple):
    scoped: ScopedRole
    # None for a stored role. One from the identity provider's groups counts until this time.
    lapses_at: datetime | None = None

    @property
    def has_lapsed(self) -> bool:
        return self.lapses_at is not None and self.lapses_at <= timezone.now()

    def access_to(self, org: str, team: str) -> TeamAccess:
        if self.scoped.org not in ("", org) or self.scoped.team not in ("", team):
            return TeamAccess.NOTHING
        return (
            TeamAccess.READ if self.scoped.role in (Role.VIEWER, Role.PROXY_VIEWER) else TeamAccess.MAKE_KEYS
        )


class RoleCheck(NamedTuple):
    """The result of checking a key against its owner's roles. The key stores it in fields of these names."""

    required_access: int
    role_problem: str = RoleProblem.NONE
    lapses_at: datetime | None = None


def roles_held(users: Collection[int] | QuerySet[Any, int]) -> Mapping[int, list[HeldRole]]:
    """Each person's stored roles, and those that the configuration gives to their last known groups."""
    held = defaultdict(list)
    bindings = RoleBinding.objects.in_force().filter(user__in=users).order_by("pk")
    for user, role, org, team in bindings.values_list("user", "role", "org__name", "team__name"):
        held[user].append(HeldRole(ScopedRole(role, org or "", team or "")))
    blocks_of, maps_of = cache(role_blocks), cache(maps_as_role_blocks)
    remembered = ProviderGroups.objects.filter(user__in=users).select_related("team", "org")
    barred = Barred.of_each(users) if remembered else {}
    for groups in remembered:
        if groups.team:
            roles = _roles_by_token(groups, groups.team.name, maps_of(groups.org))
        else:
            roles = _roles_of(groups, blocks_of(groups.org))
        held[groups.user_id] += [
            HeldRole(role, groups.lapses_at) for role in roles if not barred[groups.user_id].covers(role)
        ]
    return held


def check_owner_roles(
    held: Sequence[HeldRole], org: str, team: str, required_access: int = TeamAccess.NOTHING
) -> RoleCheck:
    """A key requires the most access that its owner has had to its team while holding it.

    So one that an admin gave to someone with no role in the team requires none, until they get one.
    """
    needed = max([required_access, *(role.access_to(org, team) for role in held if not role.has_lapsed)])
    enough = [role for role in held if role.access_to(org, team) >= needed]
    lapses = [role.lapses_at for role in enough if role.lapses_at]
    has_stored_role = len(lapses) < len(enough)
    if needed == TeamAccess.NOTHING or has_stored_role:
        return RoleCheck(needed)
    if all(role.has_lapsed for role in enough):
        return RoleCheck(needed, RoleProblem.LAPSED if enough else RoleProblem.NO_ROLE)
    return RoleCheck(needed, lapses_at=max(lapses))


def maker_may_act_as_holder(maker: User | None, holder: User | None) -> bool:
    """Whoever made a token or a link for someone else can act as them, which only a gateway admin may.

    A lead may too, until they leave, while the holder has nothing but what invitations' links gave them.
    """
    if maker is None or maker == holder:
        return True
    if maker.disabled:
        return False
    if holder and holder.is_unproven_guest:
        return not maker.offboardings.in_force().filter(org__teams__bindings__user=holder).exists()
    held = roles_held([maker.pk])[maker.pk]
    return any(role.scoped.role == Role.PROXY_ADMIN and not role.has_lapsed for role in held)


def known_to_former_admins(keys: KeyQuerySet) -> KeyQuerySet:
    """The live keys whose secret was shown to someone who is not their owner and no longer their admin."""
    shown = keys.live().filter(secret_given_to__isnull=False).exclude(owner=F("secret_given_to")).order_by()
    over_team = Q(team=OuterRef("team")) | Q(org=OuterRef("team__org")) | Q(role=Role.PROXY_ADMIN)
    as_admin = RoleBinding.objects.filter(
        over_team, user=OuterRef("secret_given_to"), user__deactivated_at=None, role__in=ADMIN_ROLES
    )
    columns = ("secret_given_to", "secret_given_to__deactivated_at", "team__org__name", "team__name")
    # Those without a stored role may still be admins through a group.
    doubtful = list(shown.exclude(Exists(as_admin)).values_list(*columns).distinct())
    held = roles_held({user for user, *_ in doubtful})
    former = [
        Q(secret_given_to=user, team__name=team)
        for user, deactivated_at, org, team in doubtful
        if deactivated_at or not administers(held[user], org, team)
    ]
    return shown.filter(Q(*former[:MAX_FORMER_ADMINS], _connector=Q.OR)) if former else shown.none()


def administers(held: Sequence[HeldRole], org: str, team: str) -> bool:
    return any(
        role.scoped.role in ADMIN_ROLES and role.access_to(org, team) and not role.has_lapsed for role in held
    )


def in_groups_of_admins() -> list[int]:
    """Those with a group that gives an admin's role somewhere. `roles_held` then tells where."""
    providers = config.current().sso_blocks.values()
    blocks = [block for sso in providers for block in sso.roles if block.role in ADMIN_ROLES]
    if not blocks:
        return []
    remembered = ProviderGroups.objects.filter(team=None).values_list("user", "claims")
    return [
        user
        for user, claims in remembered
        if any(
            matches(block, block.claim, value) for block in blocks for value in claims.get(block.claim, ())
        )
    ]


def matches(block: RoleMapping, claim: str, value: str) -> bool:
    return block.claim == claim and block.value.removeprefix("/") == value.removeprefix("/")


def role_blocks(org: Organisation | None) -> list[RoleMapping]:
    """The `sso.role` blocks of an organisation's provider or, with None, of the gateway's own."""
    sso = provider_blocks.blocks_of(org).sso
    return provider_blocks.in_force(org, sso.roles) if sso else []


def maps_as_role_blocks(org: Organisation | None) -> list[RoleMapping]:
    """A `jwt.map` block makes its group members of its team."""
    if not (jwt := provider_blocks.blocks_of(org).jwt):
        return []
    return [
        RoleMapping(
            claim=block.claim or jwt.groups_claim, value=block.value, role=Role.MEMBER, team=block.team
        )
        for block in provider_blocks.in_force(org, jwt.maps)
    ]


def _roles_of(groups: ProviderGroups, blocks: list[RoleMapping]) -> list[ScopedRole]:
    return [
        ScopedRole(block.role, block.org or "", block.team or "")
        for block in blocks
        if any(matches(block, block.claim, value) for value in groups.claims.get(block.claim, ()))
    ]


def _roles_by_token(groups: ProviderGroups, team: str, maps: list[RoleMapping]) -> list[ScopedRole]:
    of_team = [block for block in maps if block.team == team]
    if groups.claims:
        return _roles_of(groups, of_team)
    # The provider withheld the groups, or the token was last used before an upgrade. Any map may be theirs.
    return [ScopedRole(Role.MEMBER, team=team)] if of_team else []
