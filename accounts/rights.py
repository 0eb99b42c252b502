"""Who may change what. Services enforce these rules, and the console asks them what to offer.

What an actor may read is decided by each model's `visible_to`.
"""

from django.core.exceptions import PermissionDenied
from django.db.models import Model, Q, QuerySet

from accounts.actor import Actor
from accounts.models import Key, Organisation, Project, RoleBinding, Team, User
from accounts.models.keys import Authority
from accounts.roles import Role, ScopedRole


def require(allowed: bool, action: str) -> None:
    if not allowed:
        raise PermissionDenied(f"You may not {action}.")


def may_manage_orgs(actor: Actor) -> bool:
    return _administers(actor, None)


def may_adjust(actor: Actor) -> bool:
    """Credit, charge or reprice any scope's usage."""
    return _administers(actor, None)


def may_set_notices(actor: Actor) -> bool:
    return _administers(actor, None)


def may_drain_servers(actor: Actor) -> bool:
    return _administers(actor, None)


def may_manage_teams(actor: Actor, org: Organisation) -> bool:
    """Create and disable the organisation's teams."""
    return _administers(actor, org)


def may_configure_team(actor: Actor, team: Team) -> bool:
    """Change the team's projects, its model list and its members' limits."""
    return _administers(actor, team)


def may_set_allowlist(actor: Actor, target: Organisation | Team | Key) -> bool:
    return _administers(actor, target.team if isinstance(target, Key) else target)


def may_create_users(actor: Actor) -> bool:
    return _administers(actor, None) or bool(actor.orgs_as(Role.ORG_ADMIN))


def may_manage_users(actor: Actor) -> bool:
    """Rename, disable, restore, link or sign in as a person, who may belong to several organisations."""
    return _administers(actor, None)


def may_offboard(actor: Actor, org: Organisation) -> bool:
    """And readmit."""
    return _administers(actor, org)


def orgs_for_offboarding(actor: Actor, user: User) -> QuerySet[Organisation]:
    """The active organisations for which `may_offboard` is true, but for those that the person has left."""
    return orgs_for_new_teams(actor).exclude(pk__in=user.offboardings.in_force().values("org"))


def may_download_person(actor: Actor, user: User) -> bool:
    """All that is held about them, in every organisation."""
    return _administers(actor, None) or actor.user == user


def may_manage_tokens(actor: Actor, user: User) -> bool:
    return _administers(actor, None) or actor.user == user


def may_list_credentials(actor: Actor, user: User) -> bool:
    """See the person's admin tokens and identities."""
    return actor.sees_everything or actor.user == user


def roles_on(scope: Organisation | Team | None) -> tuple[Role, ...]:
    """The roles that exist on a scope; None is the whole gateway."""
    if isinstance(scope, Team):
        return Role.MEMBER, Role.VIEWER, Role.TEAM_ADMIN
    return (Role.VIEWER, Role.ORG_ADMIN) if scope else (Role.PROXY_VIEWER, Role.PROXY_ADMIN)


def grantable_roles(actor: Actor, scope: Organisation | Team | None) -> tuple[Role, ...]:
    if _administers(actor, scope.org if isinstance(scope, Team) else scope):
        return roles_on(scope)
    return (Role.MEMBER, Role.VIEWER) if _administers(actor, scope) else ()


def may_grant(
    actor: Actor, role: str, scope: Organisation | Team | None, source: str = RoleBinding.Source.MANUAL
) -> bool:
    """Whoever may grant a role may also remove it. Only a gateway admin may do so in SCIM's name."""
    may_use_source = source == RoleBinding.Source.MANUAL or _administers(actor, None)
    return may_use_source and role in grantable_roles(actor, scope)


def may_create_key(actor: Actor, team: Team) -> bool:
    return _administers(actor, team) or _is_member(actor, team)


def may_administer_keys(actor: Actor, team: Team) -> bool:
    """Choose a key's owner, change its tags, and go past the members' limits."""
    return _administers(actor, team)


def may_edit_key(actor: Actor, key: Key) -> bool:
    """A synthetic key has no secret, and takes its limits from the configuration."""
    is_own = _owns(actor, key) and _is_member(actor, key.team)
    return not key.is_synthetic and (is_own or _administers(actor, key.team))


def may_rotate_key(actor: Actor, key: Key) -> bool:
    return may_edit_key(actor, key) and (not key.reach or may_set_up_front_end(actor, key))


def may_schedule_rotation(actor: Actor, key: Key) -> bool:
    return _administers(actor, key.team) and may_rotate_key(actor, key)


def may_set_up_front_end(actor: Actor, key: Key) -> bool:
    """Whoever has a front end's secrets can spend for all in its reach, so this takes as much authority."""
    return (admin_authority(actor, key.team) or 0) >= (key.reach or Authority.TEAM)


def may_run_scheduled_rotations(actor: Actor) -> bool:
    return _administers(actor, None)


def may_revoke_key(actor: Actor, key: Key) -> bool:
    """An owner may, even after leaving the team. Revoking a synthetic key bars a person, so is for admins."""
    return _administers(actor, key.team) or (_owns(actor, key) and not key.is_synthetic)


def authority_over(actor: Actor, key: Key) -> Authority | None:
    """The authority with which the actor suspends the key; None if they may not."""
    return Authority.OWNER if _owns(actor, key) else admin_authority(actor, key.team)


def may_suspend_key(actor: Actor, key: Key) -> bool:
    return authority_over(actor, key) is not None


def may_cancel_request(actor: Actor, team: Team, user_id: int) -> bool:
    """Takes the team and the person that an open request counts for."""
    return _administers(actor, team) or actor.user_id == user_id


def may_resume_key(actor: Actor, key: Key) -> bool:
    """It takes the authority of whoever suspended it. If that was an admin, its owner needs more."""
    held, needed = admin_authority(actor, key.team) or 0, key.suspended_by or Authority.OWNER
    return (needed == Authority.OWNER or held > needed) if _owns(actor, key) else held >= needed


def may_restore(actor: Actor, target: Model) -> bool:
    """A team or a project needs its parent in service. A revoked secret never works again."""
    match target:
        case Organisation():
            return may_manage_orgs(actor)
        case Team():
            is_theirs = may_manage_teams(actor, target.org) and _may_undo(actor, target, "disabled")
            return not target.org.disabled and is_theirs
        case Project():
            return not target.team.disabled and _may_undo(actor, target, "disabled")
        case User():
            return may_manage_users(actor) and not hasattr(target, "erasure")
        case Key() if target.is_synthetic:
            return _may_undo(actor, target, "revoked")
    return False


def _may_undo(actor: Actor, target: Team | Project | Key, ending: str) -> bool:
    """It takes an admin of the team, with the authority of whoever ended it."""
    held = admin_authority(actor, target if isinstance(target, Team) else target.team) or 0
    return held >= max(map(int, target.bounds.get(ending, {})), default=Authority.TEAM)


def may_set_budget(actor: Actor, kind: str, team: Team | None) -> bool:
    """A budget is set from the level above, so that nobody can lift their own.

    `team` is the one that the budget is on or inside. An organisation's or a tag's budget has none.
    """
    return _administers(actor, team.org if team and kind == Team.kind else team)


def may_set_budget_somewhere(actor: Actor, kind: str) -> bool:
    if _administers(actor, None):
        return True
    if actor.orgs_as(Role.ORG_ADMIN):
        return kind not in (Organisation.kind, "tag")
    return bool(actor.teams_as(Role.TEAM_ADMIN)) and kind not in (Organisation.kind, "tag", Team.kind)


def orgs_for_new_teams(actor: Actor) -> QuerySet[Organisation]:
    """The active organisations for which `may_manage_teams` is true."""
    active = Organisation.objects.visible_to(actor).filter(disabled_at=None).order_by("name")
    return active if _administers(actor, None) else active.filter(name__in=actor.orgs_as(Role.ORG_ADMIN))


def teams_for_new_keys(actor: Actor) -> QuerySet[Team]:
    """The active teams for which `may_create_key` is true."""
    return _teams_with_role(actor, Role.TEAM_ADMIN, Role.MEMBER)


def chargeable_keys(actor: Actor) -> QuerySet[Key]:
    """The keys that the actor may use in the playground: their own, and their teams' that have no owner.

    A synthetic key is left out: its limits are not stored with it, and so would not apply.
    """
    unowned = Q(owner=None, team__in=_teams_with_role(actor, Role.TEAM_ADMIN))
    live = Key.objects.visible_to(actor).live().unsuspended().exclude(secret_hash=None)
    usable = live.filter(unowned | Q(owner=actor.user) if actor.user else unowned)
    return usable.select_related("team__org", "project__team", "owner")


def _teams_with_role(actor: Actor, *roles: str) -> QuerySet[Team]:
    """The active teams in which the actor has one of the roles, or which they administer from above."""
    active = Team.objects.visible_to(actor).filter(disabled_at=None).select_related("org").order_by("name")
    with_role = Q(name__in=actor.teams_as(*roles)) | Q(org__name__in=actor.orgs_as(Role.ORG_ADMIN))
    return active if _administers(actor, None) else active.filter(with_role)


def _administers(actor: Actor, scope: Organisation | Team | None) -> bool:
    """Whether the actor is an admin of the scope or of one above it; None is the whole gateway."""
    if isinstance(scope, Team):
        return scope.name in actor.teams_as(Role.TEAM_ADMIN) or _administers(actor, scope.org)
    if scope and scope.name in actor.orgs_as(Role.ORG_ADMIN):
        return True
    return ScopedRole(Role.PROXY_ADMIN) in actor.roles


def admin_authority(actor: Actor, over: Organisation | Team | None) -> Authority | None:
    org = over.org if isinstance(over, Team) else over
    scopes = {Authority.GATEWAY: None, Authority.ORG: org, Authority.TEAM: over}
    return next((authority for authority, scope in scopes.items() if _administers(actor, scope)), None)


def _is_member(actor: Actor, team: Team) -> bool:
    return actor.user is not None and team.name in actor.teams_as(Role.MEMBER)


def _owns(actor: Actor, key: Key) -> bool:
    return actor.user is not None and key.owner_id == actor.user_id
