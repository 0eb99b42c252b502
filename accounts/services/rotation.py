"""Gives a key a new secret, by hand or on a schedule. It keeps its ID, and so its limits and history."""

import logging
import math
from datetime import datetime, timedelta
from typing import Any

from django.core.exceptions import ValidationError
from django.utils import timezone

from accounts import audit, credentials, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Key, Names, RotationSchedule
from accounts.models.keys import UNKNOWN_HOLDERS
from accounts.services import bounds
from accounts.services.base import conflict, locked_as, locked_transaction
from accounts.services.keys import check_changeable
from llmflow.core import config
from llmflow.core.config.secret_references import VaultReference, vault_reference
from llmflow.core.config.secrets import SecretError, write_secret

logger = logging.getLogger(__name__)

MAX_GRACE = timedelta(hours=720)
MIN_EVERY, MAX_EVERY = timedelta(hours=1), timedelta(hours=8784)
# How long other replicas wait before retrying a rotation that has begun. Writing to Vault takes far less.
RETRY_AFTER = timedelta(minutes=5)


def rotate_key(
    actor: Actor, key: Key, grace_period: timedelta = timedelta(), *, end_earlier_grace: bool = False
) -> str:
    """Returns the new secret. The one it replaces works until `key.previous_expires_at`.

    A key keeps one replaced secret. Rotating without a grace period, as after a leak, ends that one too.
    """
    with locked_as(actor, key) as actor:
        check_changeable(key, rights.may_rotate_key(actor, key), "rotate this key")
        _check_not_expired(key)
        if not timedelta() <= grace_period <= MAX_GRACE:
            raise ValidationError({"grace_period": "Use at most 720h."})
        if grace_period and key.is_in_grace and not end_earlier_grace:
            raise conflict(
                "end_earlier_grace",
                f"The secret before this one works until {key.previous_expires_at:%Y-%m-%d %H:%M} UTC, and "
                "rotating would stop it now. Wait until then, or set this to true.",
            )
        secret = _secret_from(seed := credentials.new_secret(""))
        _replace_secret(actor, key, credentials.digest(secret), grace_period)
        # Vault gets this same secret, since a second rotation would end the grace period of the one it holds.
        RotationSchedule.objects.filter(key=key).update(due_at=timezone.now(), seed=seed)
    return secret


def schedule_rotation(
    actor: Actor, key: Key, *, every: timedelta, grace_period: timedelta, target: str
) -> RotationSchedule:
    with locked_as(actor, key) as actor:
        check_changeable(key, rights.may_schedule_rotation(actor, key), "schedule this key's rotation")
        _check_not_expired(key)
        _check_periods(every, grace_period)
        _bind(actor, key, {"every": every.total_seconds(), "grace_period": grace_period.total_seconds()})
        _target_of(key, target)
        if RotationSchedule.objects.filter(target=target, key__revoked_at=None).exclude(key=key).exists():
            raise conflict("target", "Another key is rotated into this field.")
        before = _describe(earlier := RotationSchedule.objects.filter(key=key).first())
        due_at = _after_grace(key, (key.rotated_at or key.created_at) + every)
        schedule = RotationSchedule(key=key, every=every, grace_period=grace_period, due_at=due_at)
        schedule.target = target
        if earlier and earlier.seed:
            schedule.seed, schedule.due_at = earlier.seed, earlier.due_at
        schedule.clean_fields()
        schedule.save()
        after = _describe(schedule)
        audit.record(actor, "key.rotation_scheduled", key, within=key.team, before=before, after=after)
    return schedule


def clear_schedule(actor: Actor, key: Key) -> None:
    with locked_as(actor, key) as actor:
        rights.require(rights.may_schedule_rotation(actor, key), "schedule this key's rotation")
        if schedule := RotationSchedule.objects.filter(key=key).first():
            _bind(actor, key, {})
            audit.record(actor, "key.rotation_scheduled", key, within=key.team, before=_describe(schedule))
            schedule.delete()


def due_keys(most: int) -> list[Key]:
    return list(Key.objects.live().filter(rotation__due_at__lte=timezone.now()).order_by("?")[:most])


def rotate_if_due(actor: Actor, key: Key) -> bool:
    """Stores the new secret's hash, writes the secret to Vault with no lock held, then retires the old one.

    Both secrets work in between, so neither a failed write nor a crash leaves a client without one.
    """
    rights.require(rights.may_run_scheduled_rotations(actor), "run scheduled rotations")
    if not (schedule := _begin_rotation(key)):
        return False
    digest = credentials.digest(secret := _secret_from(schedule.seed))
    try:
        write_secret(_target_of(key, schedule.target), secret, config.current())
    except (SecretError, ValidationError) as error:
        _record_failure(actor, key, error.messages[0] if isinstance(error, ValidationError) else str(error))
        return False
    with locked_transaction(key):
        # The key may have been revoked, or rotated by hand, while Vault was being written.
        if key.revoked_at or digest not in (key.secret_hash, key.next_secret_hash):
            _set_due(key, timezone.now())
            return False
        if digest == key.next_secret_hash:
            _replace_secret(actor, key, digest, schedule.grace_period)
        due_at = _after_grace(key, timezone.now() + schedule.every)
        RotationSchedule.objects.filter(key=key).update(due_at=due_at, seed="", failure="")
    return True


def _after_grace(key: Key, due_at: datetime) -> datetime:
    """A rotation would end the grace period of the one before, so it waits for that."""
    return max(due_at, key.previous_expires_at or due_at)


def _secret_from(seed: str) -> str:
    return credentials.KEY_PREFIX + credentials.derived_secret("llmflow.rotation", seed)


def _begin_rotation(key: Key) -> RotationSchedule | None:
    """A further try sends the same secret, since a write that timed out may have reached its readers."""
    with locked_transaction(key):
        now = timezone.now()
        due = RotationSchedule.objects.filter(key=key, key__revoked_at=None, due_at__lte=now)
        if schedule := due.first():
            if not schedule.seed and key.is_in_grace:
                _set_due(key, _after_grace(key, now))
                return None
            schedule.due_at, schedule.seed = now + RETRY_AFTER, schedule.seed or credentials.new_secret("")
            schedule.save()
            if (digest := credentials.digest(_secret_from(schedule.seed))) != key.secret_hash:
                key.next_secret_hash = digest
                key.save(update_fields=["next_secret_hash"])
        return schedule


def _record_failure(actor: Actor, key: Key, reason: str) -> None:
    logger.error("cannot rotate %s: %s", key, reason)
    with locked_transaction():
        RotationSchedule.objects.filter(key=key).update(due_at=timezone.now(), failure=reason)
        audit.record(actor, "key.rotation_failed", key, within=key.team, after={"reason": reason})


def _set_due(key: Key, due_at: datetime) -> None:
    RotationSchedule.objects.filter(key=key).update(due_at=due_at)


def _replace_secret(actor: Actor, key: Key, digest: str, grace_period: timedelta) -> None:
    is_for_vault = digest == key.next_secret_hash or RotationSchedule.objects.filter(key=key).exists()
    key.rotated_at = timezone.now()
    # Also without a grace period, so that a call with the old secret can be put down to its key.
    key.previous_secret_hash = key.secret_hash
    key.previous_expires_at = key.rotated_at + grace_period
    key.secret_hash, key.next_secret_hash = digest, None
    key.previous_secret_given_to, key.secret_given_to = key.secret_given_to, actor.user
    key.previous_secret_shared_with = key.secret_shared_with
    key.secret_shared_with = [UNKNOWN_HOLDERS] if is_for_vault else sorted(actor.shared_with)
    hashes = ["secret_hash", "previous_secret_hash", "next_secret_hash"]
    given_to = ["secret_given_to", "previous_secret_given_to"]
    shared_with = ["secret_shared_with", "previous_secret_shared_with"]
    key.save(update_fields=[*hashes, *given_to, *shared_with, "previous_expires_at", "rotated_at"])
    after = {"previous_expires_at": key.previous_expires_at}
    audit.record(actor, "key.rotated", key, within=key.team, after=after)
    announce(Change("key", key.id))


def _check_not_expired(key: Key) -> None:
    if key.has_expired:
        raise conflict("id", "This key has expired, so a new secret would not work. Extend it first.")


def _bind(actor: Actor, key: Key, seconds: dict[str, float]) -> None:
    """A schedule from above can only be shortened. With no periods, it is being cleared."""
    if bound := bounds.above(actor, key, "rotation"):
        every, grace = (f"{bound.value[name] / 3600:g}h" for name in ("every", "grace_period"))
        for name, most in bound.value.items():
            if seconds.get(name, math.inf) > most:
                raise bound.refusal(name, f"at most {every} between rotations, and a grace period of {grace}")
    if bounds.note(actor, key, "rotation", seconds):
        key.save(update_fields=["bounds"])


def _check_periods(every: timedelta, grace_period: timedelta) -> None:
    if not MIN_EVERY <= every <= MAX_EVERY:
        raise ValidationError({"every": "Use from 1h to 8784h, or 0s to clear the schedule."})
    if not timedelta() < grace_period < every:
        raise ValidationError({"grace_period": "Use more than 0s, and less than every."})


def _target_of(key: Key, target: str) -> VaultReference:
    """The target must be in the team's own folder, so that its admins cannot overwrite others' secrets."""
    if not (settings := config.current().key_rotation):
        raise ValidationError("Scheduled rotation needs a key_rotation block in the configuration.")
    try:
        reference = vault_reference(target)
    except ValueError as error:
        raise ValidationError({"target": f"It {error}"}) from None
    folder = f"vault:{settings.vault_prefix}/{key.team}/"
    # A renamed team's programs still read its keys from the folder of its former name.
    folders = tuple(
        f"vault:{settings.vault_prefix}/{name}/" for name in Names.load().every("team", key.team.name)
    )
    if reference.version or not target.startswith(folders):
        raise ValidationError({"target": f"Use {folder}<name>#<field>, without a version."})
    return reference


def _describe(schedule: RotationSchedule | None) -> dict[str, Any] | None:
    if schedule is None:
        return None
    return {"every": schedule.every, "grace_period": schedule.grace_period, "target": schedule.target}
