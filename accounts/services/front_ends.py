"""Marks a key as a front end's, and gives it a secret with which to sign for its people."""

from typing import Any

from django.core.exceptions import ValidationError
from django.utils import timezone

from accounts import audit, credentials, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Key, RotationSchedule, Team
from accounts.models.keys import Reach
from accounts.services.base import conflict, locked_as
from accounts.services.keys import check_changeable


def reaches_for(actor: Actor, team: Team) -> list[Reach]:
    """Those that the actor may give to a key of the team, the widest last."""
    return [reach for reach in Reach if reach <= (rights.admin_authority(actor, team) or 0)]


def mark(actor: Actor, key: Key, reach: Reach | None = None) -> None:
    """Without a reach, a front end keeps the one that it has, and a new one gets the actor's widest."""
    with locked_as(actor, key) as actor:
        if key.reach and reach in (None, key.reach) and rights.may_edit_key(actor, key):
            return
        _check(actor, key)
        if key.owner_id or key.is_synthetic:
            problem = "A front end's key must belong to its team, and this one has an owner. Create another."
            raise ValidationError({"acts_for_users": problem})
        allowed = reaches_for(actor, key.team)
        reach = reach or allowed[-1]
        rights.require(reach in allowed, f"let a key act for the members of {reach.label}")
        if reach > (key.reach or Reach.TEAM):
            _check_secrets(actor, key, reach)
        _check_schedule(key, reach)
        before = _describe(key)
        key.marked_reach, key.marked_in = reach, key.team.org
        _save(actor, key, before)


def unmark(actor: Actor, key: Key) -> None:
    with locked_as(actor, key) as actor:
        if not key.reach and rights.may_edit_key(actor, key):
            return
        _check(actor, key)
        before = _describe(key)
        key.marked_reach, key.marked_in, key.signing_seed = None, None, ""
        _save(actor, key, before)


def new_signing_secret(actor: Actor, key: Key) -> str:
    """From now on the key names people only by tokens that are signed with this."""
    with locked_as(actor, key) as actor:
        _check(actor, key)
        if not key.reach:
            raise conflict("id", "This is not a front end's key. Set acts_for_users first.")
        before = _describe(key)
        key.signing_seed = credentials.new_secret("")
        _save(actor, key, before)
    return key.signing_secret


def remove_signing_secret(actor: Actor, key: Key) -> None:
    with locked_as(actor, key) as actor:
        _check(actor, key)
        if key.signing_seed:
            before = _describe(key)
            key.signing_seed = ""
            _save(actor, key, before)


def _check(actor: Actor, key: Key) -> None:
    action = f"set up a front end for {key.reach.label}" if key.reach else "make this a front end's key"
    check_changeable(key, rights.may_set_up_front_end(actor, key), action)


def _check_secrets(actor: Actor, key: Key, reach: Reach) -> None:
    """Whoever was shown a secret that still works would gain the wider reach with it."""
    holders = {key.secret_given_to, key.previous_secret_given_to if key.is_in_grace else None}
    for holder in filter(None, holders - {actor.user}):
        if reach not in reaches_for(Actor.for_user(holder), key.team):
            raise conflict(
                "acts_for_users",
                f"{holder} has a secret of this key, and could then spend for the members of {reach.label}. "
                "Rotate it without a grace period first, or create another.",
            )


def _check_schedule(key: Key, reach: Reach) -> None:
    """A schedule hands every later secret to whoever chose its field in Vault."""
    scheduled_by = key.set_by("rotation")
    if scheduled_by < reach and RotationSchedule.objects.filter(key=key).exists():
        problem = "An admin below you scheduled this key's rotation. Clear it, or save it yourself."
        raise conflict("acts_for_users", problem)


def _save(actor: Actor, key: Key, before: dict[str, Any]) -> None:
    key.marked_at = timezone.now()
    key.save(update_fields=["marked_at", "marked_reach", "marked_in", "signing_seed"])
    audit.record(actor, "key.front_end_set", key, within=key.team, before=before, after=_describe(key))
    announce(Change("key", key.id))


def _describe(key: Key) -> dict[str, Any]:
    return {"acts_within": key.acts_within, "has_signing_secret": key.has_signing_secret}
