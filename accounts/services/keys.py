from collections.abc import Mapping, Sequence
from copy import deepcopy
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any

from django.core.exceptions import ValidationError

from accounts import audit, credentials, held_roles, rights
from accounts.actor import Actor
from accounts.changes import Change, adding_tags, announce
from accounts.models import Key, Project, Team, User
from accounts.models.keys import LIMITS
from accounts.services import bounds, cascade, people
from accounts.services.base import (
    check_active,
    check_expiry,
    check_limit,
    check_not_offboarded,
    conflict,
    locked_as,
)

EDITABLE = ("name", "tags", "expires_at", *LIMITS)
DEFAULT_MAX_KEYS = 100
# A tag spends from its budget, and removing one would escape that budget.
TAGGING = "choose a key's tags; ask the team's admins"


def create_key(
    actor: Actor,
    *,
    team: Team,
    project: Project | None = None,
    owner: User | None = None,
    name: str = "",
    rpm: int | None = None,
    tpm: int | None = None,
    max_inflight: int | None = None,
    tags: Sequence[str] = (),
    expires_at: datetime | None = None,
) -> tuple[Key, str]:
    """Returns the key and its secret, which is stored nowhere. A key that a member creates is owned by them.

    In a key with an owner, a limit that is left out is the team's member limit.
    """
    with locked_as(actor, team, project, owner) as actor:
        rights.require(rights.may_create_key(actor, team), f"create keys for {team}")
        check_active(team)
        if project and (project.team != team or project.disabled):
            raise ValidationError({"project": f"{team} has no active project of that name."})
        rights.require(not tags or rights.may_administer_keys(actor, team), TAGGING)
        check_expiry(expires_at)
        key = Key(team=team, project=project, name=name)
        _set_tags(actor, key, sorted(set(tags)))
        key.owner = _owner(actor, team, owner)
        limits = dict(zip(LIMITS, (rpm, tpm, max_inflight), strict=True))
        for field in LIMITS:
            setattr(key, field, key.ceiling(field))
        _set_limits(actor, key, {field: limit for field, limit in limits.items() if limit is not None})
        _set_expiry(actor, key, expires_at)
        secret = credentials.new_secret(credentials.KEY_PREFIX)
        key.secret_hash, key.secret_given_to = credentials.digest(secret), actor.user
        key.secret_shared_with = sorted(actor.shared_with)
        if key.owner:
            check_not_offboarded("owner", [key.owner], team)
            held = held_roles.roles_held([key.owner.pk])[key.owner.pk]
            key.required_access, key.role_problem, key.lapses_at = held_roles.check_owner_roles(
                held, team.org.name, team.name
            )
        key.clean_fields()
        key.save(force_insert=True)
        after = _describe(key, ("project", "owner", *EDITABLE))
        audit.record(actor, "key.created", key, within=team, after=after)
    return key, secret


def edit_key(actor: Actor, key: Key, **changes: Any) -> None:
    """Takes any of `EDITABLE`. None lifts the expiry, and returns a limit to what applies from above."""
    if unknown := set(changes) - set(EDITABLE):
        raise ValidationError({min(unknown): "This cannot be changed."})
    if "tags" in changes:
        changes["tags"] = sorted(set(changes["tags"]))
    with locked_as(actor, key) as actor:
        check_changeable(key, rights.may_edit_key(actor, key), "edit this key")
        limits = {field: changes.pop(field) for field in LIMITS if field in changes}
        changes = {field: value for field, value in changes.items() if value != getattr(key, field)}
        old = deepcopy(_describe(key, (*EDITABLE, "granted_limits", "bounds")))
        if not rights.may_administer_keys(actor, key.team):
            _check_member_changes(key, changes)
        _set_limits(actor, key, {name: new for name, new in limits.items() if not _follows(key, name, new)})
        if "expires_at" in changes:
            check_expiry(changes["expires_at"])
            _set_expiry(actor, key, changes.pop("expires_at"))
        if "tags" in changes:
            _set_tags(actor, key, changes.pop("tags"))
        for field, value in changes.items():
            setattr(key, field, value)
        key.clean_fields()
        if changed := [field for field in old if getattr(key, field) != old[field]]:
            key.save(update_fields=changed)
            shown = [field for field in changed if field in EDITABLE] or changed
            before, after = {field: old[field] for field in shown}, _describe(key, shown)
            audit.record(actor, "key.edited", key, within=key.team, before=before, after=after)
            announce(Change("key", key.id))


def revoke_key(actor: Actor, key: Key) -> None:
    with locked_as(actor, key) as actor:
        rights.require(rights.may_revoke_key(actor, key), "revoke this key")
        # Only a synthetic key can be restored, which then takes as much authority.
        if key.is_synthetic and bounds.note(actor, key, "revoked", True):
            key.save(update_fields=["bounds"])
        if not key.revoked_at:
            cascade.revoke(actor, [key])
            announce(Change("key", key.id))


def most_for_owner(actor: Actor, key: Key, limit: str) -> int | None:
    bound = bounds.above(actor, key, limit)
    return min(filter(None, (key.ceiling(limit), bound.value if bound else None)), default=None)


def bound_on(actor: Actor, key: Key, limit: str) -> bounds.Bound | None:
    """What holds an admin back: the lower of the bounds on the key and on its team's members.

    An exception to the second can stay or come down, and never go up.
    """
    found = [bounds.above(actor, key, limit)]
    if key.owner_id and (on_members := bounds.above(actor, key.team, limit)):
        granted = key.granted_limits.get(limit, on_members.value)
        found.append(on_members._replace(value=max(on_members.value, granted)) if granted else None)
    return min(filter(None, found), key=attrgetter("value"), default=None)


def check_changeable(key: Key, allowed: bool, action: str) -> None:
    """Refuses a change that the actor has no right to make, or one to a revoked key."""
    note = ", which stands for a person's access tokens" if key.is_synthetic else ""
    rights.require(allowed, action + note)
    if key.revoked_at:
        raise conflict("id", "This key is revoked.")


def _owner(actor: Actor, team: Team, chosen: User | None) -> User | None:
    if rights.may_administer_keys(actor, team):
        if chosen and (chosen.disabled or not User.objects.visible_to(actor).contains(chosen)):
            raise ValidationError({"owner": "There is no such active person. Give them a role first."})
        if chosen and chosen != actor.user:
            people.check_names_are_proven("owner", [chosen])
        bound = bounds.above(actor, team, "max_keys")
        if chosen and bound and _keys_of(chosen, team) >= bound.value:
            raise bound.refusal("owner", f"each member at most {_live_keys(bound.value)}")
        return chosen
    rights.require(chosen in (None, actor.user), "create keys for someone else")
    most = team.member_limits.get("max_keys") or DEFAULT_MAX_KEYS
    if _keys_of(actor.user, team) >= most:
        raise ValidationError(f"A member of {team} may have {_live_keys(most)}. Revoke one first.")
    return actor.user


def _keys_of(owner: User | None, team: Team) -> int:
    return team.keys.live().filter(owner=owner).exclude(secret_hash=None).count()


def _live_keys(count: int) -> str:
    return "1 live key" if count == 1 else f"{count} live keys"


def _follows(key: Key, field: str, limit: int | None) -> bool:
    """Whether the key has this value from the members' limits. Sending that back makes no exception."""
    is_inherited = bool(key.owner_id) and field not in key.granted_limits
    return is_inherited and bool(limit) and limit == getattr(key, field) == key.ceiling(field)


def _set_limits(actor: Actor, key: Key, limits: Mapping[str, int | None]) -> None:
    set_limit = _grant_limit if rights.may_administer_keys(actor, key.team) else _choose_limit
    for field, limit in limits.items():
        check_limit(field, limit)
        set_limit(actor, key, field, limit)


def _choose_limit(actor: Actor, key: Key, field: str, limit: int | None) -> None:
    most = most_for_owner(actor, key, field)
    if limit and most and limit > most:
        raise ValidationError({field: f"The team's admins allow at most {most}."})
    setattr(key, field, limit or most)


def _grant_limit(actor: Actor, key: Key, field: str, limit: int | None) -> None:
    on_key = bounds.above(actor, key, field)
    if limit and (bound := bound_on(actor, key, field)) and limit > bound.value:
        raise bound.refusal(field)
    bounds.note(actor, key, field, limit)
    key.granted_limits.pop(field, None)
    if not limit and on_key and not key.exceeds_ceiling(field, on_key.value):
        limit = on_key.value
    if limit:
        key.granted_limits[field] = limit
    setattr(key, field, key.ceiling(field) or limit)


def _set_expiry(actor: Actor, key: Key, expires_at: datetime | None) -> None:
    if bound := bounds.above(actor, key, "expires_at"):
        latest = datetime.fromisoformat(bound.value)
        if not expires_at or expires_at > latest:
            raise bound.refusal("expires_at", f"it until {latest.astimezone(UTC):%Y-%m-%d %H:%M} UTC")
    bounds.note(actor, key, "expires_at", expires_at and expires_at.isoformat())
    key.expires_at = expires_at


def _set_tags(actor: Actor, key: Key, tags: list[str]) -> None:
    if (bound := bounds.above(actor, key, "tags")) and not set(bound.value) <= set(tags):
        raise bound.refusal("tags", f"this key only with the tags {', '.join(bound.value)}")
    adding_tags.send(sender=None, actor=actor, key=key, tags=set(tags) - set(key.tags))
    bounds.note(actor, key, "tags", tags)
    key.tags = tags


def _check_member_changes(key: Key, changes: Mapping[str, Any]) -> None:
    rights.require("tags" not in changes, TAGGING)
    if key.expires_at and "expires_at" in changes:
        sooner = changes["expires_at"] is not None and changes["expires_at"] < key.expires_at
        rights.require(sooner, "extend a key's life; ask the team's admins")


def _describe(key: Key, fields: Sequence[str]) -> dict[str, Any]:
    return {field: getattr(key, field) for field in fields}
