"""Keeps each person's synthetic key: the key without a secret that stands for their access tokens."""

from typing import Any

from django.utils import timezone

from accounts import audit, held_roles, provider_blocks, rights
from accounts.actor import Actor
from accounts.callers import Caller, caller_of
from accounts.changes import Change, announce
from accounts.identity import claims_seen, link_requests, linking, reach, reused_names, stale_tokens
from accounts.identity.claims import TokenClaims, has_value, is_withheld
from accounts.identity.refusals import SignInRefused
from accounts.identity.subjects import ProviderSubject, subject_of
from accounts.models import Key, Organisation, Project, RoleBinding, Team, User
from accounts.models.keys import LIMITS, SYNTHETIC_PREFIX, RoleProblem
from accounts.models.leavers import Barred
from accounts.roles import Role
from accounts.services import provider_groups
from accounts.services.base import conflict, locked_as, locked_transaction
from accounts.services.tree import create_project
from llmflow.core.config.schema.identity import Jwt, TeamMapping

NAME = "access tokens"

_ACTOR = Actor.operator("access token", "system")


class _NoMapMatches(SignInRefused):
    pass


def caller_for(settings: Jwt, claims: TokenClaims, org_name: str = "") -> Caller:
    """Verify the claims first. It writes once a day, and if the person, team or limits are new.

    `org_name` is that of the `org` block in which the settings are, or empty for the top level.
    """
    if (org := provider_blocks.org_named(org_name)) and org.disabled:
        raise SignInRefused(f"{org} is disabled")
    subject = subject_of(claims, settings, org)
    try:
        caller = _caller(settings, claims, subject)
    except SignInRefused as refusal:
        claims_seen.note(subject, settings, claims, [], str(refusal))
        raise
    blocks = [block for block in held_roles.maps_as_role_blocks(org) if block.team == caller.team]
    matched = [block for block in blocks if has_value(claims, block.claim, block.value)]
    claims_seen.note(subject, settings, claims, matched)
    return caller


def _caller(settings: Jwt, claims: TokenClaims, subject: ProviderSubject) -> Caller:
    org = subject.org
    linked = Key.objects.filter(
        owner__identities__issuer=subject.issuer, owner__identities__subject=subject.id
    )
    key = linked.select_related("team__org", "project", "owner").filter(pk=_key_id(subject)).first()
    if key and key.owner and not reach.controls(org, key.owner):
        key = None
    try:
        if key is None or _has_new_owner(key, subject) or _is_out_of_date(org, key, settings, claims):
            with link_requests.recording():
                key = _bring_up_to_date(settings, claims, subject)
        else:
            stale_tokens.check(key, subject.issued_at)
            linking.note_address(_ACTOR, subject)
    except _NoMapMatches:
        if key and key.owner:
            provider_groups.note_access_token(_ACTOR, org, key.owner, None, {})
        raise
    if not (caller := caller_of(key)):
        raise SignInRefused(f"{key} of {key.owner} is revoked, or its person, project or team is disabled")
    if key.owner:
        provider_groups.note_access_token(
            _ACTOR, org, key.owner, key.team, _matched(org, settings, claims, key.team)
        )
    return caller


def restore_key(actor: Actor, key: Key) -> None:
    """Undoes a synthetic key's revocation. It cannot be replaced, as its ID is derived from the subject."""
    with locked_as(actor, key) as actor:
        rights.require(rights.may_administer_keys(actor, key.team), "restore this key")
        if not key.is_synthetic:
            raise conflict("id", "Only a key that stands for access tokens can be restored. Create another.")
        if key.revoked_at:
            rights.require(rights.may_restore(actor, key), "restore a key that an admin above you revoked")
            key.revoked_at = None
            key.bounds.pop("revoked", None)
            key.save(update_fields=["revoked_at", "bounds"])
            audit.record(actor, "key.restored", key, within=key.team, after={"owner": key.owner})
            announce(Change("key", key.id))


def _has_new_owner(key: Key, subject: ProviderSubject) -> bool:
    identity = linking.identity_of(subject) if key.owner and key.owner.deactivated_at else None
    return identity is not None and reused_names.was_recreated(identity, subject.org, subject.name)


def _key_id(subject: ProviderSubject) -> str:
    return SYNTHETIC_PREFIX + subject.digest


def _mapping(org: Organisation | None, settings: Jwt, claims: TokenClaims, user: User | None) -> TeamMapping:
    withheld, barred = False, Barred.of(user).teams if user else set()
    for mapping in provider_blocks.in_force(org, settings.maps):
        if mapping.team in barred:
            continue
        claim = mapping.claim or settings.groups_claim
        if has_value(claims, claim, mapping.value):
            return mapping
        if is_withheld(claims, claim):
            withheld = True
            provisioned = RoleBinding.objects.filter(user=user, source=RoleBinding.Source.SCIM)
            if provisioned.filter(team__name=mapping.team).exclude(role=Role.VIEWER).exists():
                return mapping
    if withheld:
        raise SignInRefused(f"the provider withheld the groups of {user}, and SCIM gives them no mapped team")
    raise _NoMapMatches(f"no map block matches {user}, whose claims are {sorted(claims)!s:.500}")


def _matched(
    org: Organisation | None, settings: Jwt, claims: TokenClaims, team: Team
) -> dict[str, list[str]]:
    """The values of each claim that match a `map` block of this team."""
    matched: dict[str, list[str]] = {}
    for mapping in provider_blocks.in_force(org, settings.maps):
        claim = mapping.claim or settings.groups_claim
        if mapping.team == team.name and has_value(claims, claim, mapping.value):
            matched.setdefault(claim, []).append(mapping.value)
    return matched


def _limits(settings: Jwt, key: Key) -> dict[str, int | None]:
    """A 0, which only a start lets through, lifts no limit that the key has."""
    return {limit: getattr(key if getattr(settings, limit) == 0 else settings, limit) for limit in LIMITS}


def _describe(key: Key) -> dict[str, Any]:
    where = {"team": key.team.name, "project": key.project.name if key.project else None}
    return where | {limit: getattr(key, limit) for limit in LIMITS}


def _is_out_of_date(org: Organisation | None, key: Key, settings: Jwt, claims: TokenClaims) -> bool:
    mapping = _mapping(org, settings, claims, key.owner)
    wanted = {"team": mapping.team, "project": mapping.project, **_limits(settings, key)}
    return bool(key.role_problem) or _describe(key) != wanted


def _bring_up_to_date(settings: Jwt, claims: TokenClaims, subject: ProviderSubject) -> Key:
    """Creates or updates the person and their key. A refusal rolls both back."""
    with locked_transaction():
        is_newcomer, began_at = linking.identity_of(subject) is None, timezone.now()
        owner = linking.person_for(_ACTOR, subject)
        if is_newcomer and owner.created_at >= began_at:
            stale_tokens.check_newcomer(subject.issued_at)
        key = Key.objects.filter(pk=_key_id(subject)).first()
        if key and key.revoked_at:
            return key
        before = _describe(key) | {"owner": key.owner} if key else None
        mapping = _mapping(subject.org, settings, claims, owner)
        key = key or Key(id=_key_id(subject), name=NAME)
        key.owner, (key.team, key.project) = owner, _team_and_project(mapping)
        for limit, value in _limits(settings, key).items():
            setattr(key, limit, value)
        stale_tokens.check(key, subject.issued_at)
        if key.role_problem:
            # An offboarding suspended it, and a `map` block has now matched where the person is not barred.
            key.role_problem = RoleProblem.NONE
            key.save(update_fields=["role_problem"])
        # Caches are not told: a cached token should keep the team that its own claims map to.
        if (after := _describe(key) | {"owner": owner}) != before:
            key.save()
            action = "key.edited" if before else "key.created"
            audit.record(_ACTOR, action, key, within=key.team, before=before, after=after)
    return key


def _team_and_project(mapping: TeamMapping) -> tuple[Team, Project | None]:
    """The project is created on first use, since the configuration has no other way to declare one."""
    team = Team.objects.select_related("org").filter(name=mapping.team).first()
    if team is None or team.disabled or team.org.disabled:
        raise SignInRefused(f"it maps to the team {mapping.team}, which does not exist or is disabled")
    if not mapping.project:
        return team, None
    project = team.projects.filter(name=mapping.project).first() or create_project(
        _ACTOR, team, mapping.project
    )
    if project.disabled:
        raise SignInRefused(f"it maps to the project {project}, which is disabled")
    return team, project
