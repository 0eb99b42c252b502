"""Who may change what. Services enforce these, and the console asks them what to offer. None queries.

What may be read is each model's `visible_to`.
"""

from accounts.actor import Actor, Role
from accounts.models import Key, Organisation, Team, User


def may_manage_orgs(actor: Actor) -> bool:
    return actor.is_proxy_admin


def may_manage_teams(actor: Actor, org: Organisation) -> bool:
    """Create and disable them."""
    return actor.administers_org(org)


def may_configure_team(actor: Actor, team: Team) -> bool:
    """Its projects, its model list and its members' limits."""
    return actor.administers_team(team)


def may_set_allowlist(actor: Actor, holder: Organisation | Team | Key) -> bool:
    if isinstance(holder, Organisation):
        return actor.administers_org(holder)
    return actor.administers_team(holder.team if isinstance(holder, Key) else holder)


def may_create_users(actor: Actor) -> bool:
    return actor.is_proxy_admin or bool(actor.orgs_as(Role.ORG_ADMIN))


def may_manage_users(actor: Actor) -> bool:
    """Rename, disable and bring back. A person may belong to several organisations, so none of them may."""
    return actor.is_proxy_admin


def may_manage_tokens(actor: Actor, user: User) -> bool:
    return actor.is_proxy_admin or actor.user == user


def roles_on(scope: Organisation | Team | None) -> tuple[Role, ...]:
    """The roles that exist on a scope; None is the whole gateway."""
    if isinstance(scope, Team):
        return Role.MEMBER, Role.VIEWER, Role.TEAM_ADMIN
    return (Role.VIEWER, Role.ORG_ADMIN) if scope else (Role.PROXY_VIEWER, Role.PROXY_ADMIN)


def grantable_roles(actor: Actor, scope: Organisation | Team | None) -> tuple[Role, ...]:
    if scope is None:
        return roles_on(scope) if actor.is_proxy_admin else ()
    if actor.administers_org(scope.org if isinstance(scope, Team) else scope):
        return roles_on(scope)
    return (Role.MEMBER, Role.VIEWER) if isinstance(scope, Team) and actor.administers_team(scope) else ()


def may_grant(actor: Actor, role: str, scope: Organisation | Team | None) -> bool:
    """Whoever may grant a role may also remove it."""
    return role in grantable_roles(actor, scope)


def may_create_key(actor: Actor, team: Team) -> bool:
    return actor.administers_team(team) or (actor.user is not None and actor.is_member_of(team))


def may_administer_keys(actor: Actor, team: Team) -> bool:
    """Choose a key's owner, change its tags, and go past the members' limits."""
    return actor.administers_team(team)


def may_edit_key(actor: Actor, key: Key) -> bool:
    """A synthetic key takes its limits from the configuration."""
    holds_it = _owns(actor, key) and actor.is_member_of(key.team)
    return not key.is_synthetic and (holds_it or actor.administers_team(key.team))


def may_rotate_key(actor: Actor, key: Key) -> bool:
    return may_edit_key(actor, key)


def may_schedule_rotation(actor: Actor, key: Key) -> bool:
    return not key.is_synthetic and actor.administers_team(key.team)


def may_revoke_key(actor: Actor, key: Key) -> bool:
    """An owner may even after leaving the team. Revoking a synthetic key bars a person, so is for admins."""
    return actor.administers_team(key.team) or (_owns(actor, key) and not key.is_synthetic)


def _owns(actor: Actor, key: Key) -> bool:
    return actor.user is not None and key.owner_id == actor.user.pk
