"""The roles that the configuration's `sso.role` blocks give to a session, from its claims."""

from accounts.identity.claims import TokenClaims, has_value
from accounts.models import Names, Organisation, Team
from accounts.roles import ScopedRole
from llmflow.core.config.schema.identity import Sso


def matched_claims(sso: Sso, claims: TokenClaims) -> dict[str, list[str]]:
    """The claim values that match a `role` block. A session stores these and no others."""
    matched: dict[str, list[str]] = {}
    for block in sso.roles:
        if has_value(claims, block.claim, block.value):
            matched.setdefault(block.claim, []).append(block.value)
    return matched


def roles_for(sso: Sso, claims: TokenClaims) -> frozenset[ScopedRole]:
    """Leaves out roles on a disabled organisation or team, whose stored roles would be removed too."""
    names = Names.load()
    blocks = [names.applied_to(block) for block in sso.roles if has_value(claims, block.claim, block.value)]
    orgs = Organisation.objects.filter(name__in=[block.org for block in blocks], disabled_at=None)
    teams = Team.objects.filter(name__in=[block.team for block in blocks], disabled_at=None)
    active_orgs = {None, *orgs.values_list("name", flat=True)}
    active_teams = {None, *teams.values_list("name", flat=True)}
    return frozenset(
        ScopedRole(block.role, block.org or "", block.team or "")
        for block in blocks
        if block.org in active_orgs and block.team in active_teams
    )
