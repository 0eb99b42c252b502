"""The roles that the configuration's `sso.role` blocks give to a session, from its claims."""

from accounts import held_roles
from accounts.identity.claims import TokenClaims, has_value
from accounts.models import Organisation, Team, User
from accounts.models.leavers import Barred
from accounts.roles import ScopedRole
from llmflow.core.config.schema.identity import RoleMapping, Sso


def matched_claims(sso: Sso, claims: TokenClaims) -> dict[str, list[str]]:
    """The claim values that match a `role` block. A session stores these and no others."""
    matched: dict[str, list[str]] = {}
    for block in sso.roles:
        if has_value(claims, block.claim, block.value):
            matched.setdefault(block.claim, []).append(block.value)
    return matched


def roles_for(org: Organisation | None, user: User, claims: TokenClaims) -> frozenset[ScopedRole]:
    blocks = matched_blocks(org, user, claims)
    return frozenset(ScopedRole(block.role, block.org or "", block.team or "") for block in blocks)


def matched_blocks(org: Organisation | None, user: User, claims: TokenClaims) -> list[RoleMapping]:
    """Leaves out roles where stored ones would be removed too: after a disabling or an offboarding."""
    blocks = [block for block in held_roles.role_blocks(org) if has_value(claims, block.claim, block.value)]
    orgs = Organisation.objects.filter(name__in=[block.org for block in blocks], disabled_at=None)
    teams = Team.objects.filter(name__in=[block.team for block in blocks], disabled_at=None)
    barred = Barred.of(user)
    active_orgs = {None, *orgs.values_list("name", flat=True)} - barred.orgs
    active_teams = {None, *teams.values_list("name", flat=True)} - barred.teams
    return [block for block in blocks if block.org in active_orgs and block.team in active_teams]
