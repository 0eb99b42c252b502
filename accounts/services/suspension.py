"""Suspends and resumes keys: by hand, and as their owners lose and regain roles."""

from collections.abc import Collection, Iterator
from functools import partial

from django.db.models import QuerySet
from django.utils import timezone

from accounts import audit, held_roles, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.held_roles import RoleCheck
from accounts.models import Key, User
from accounts.services.base import BATCH_SIZE, conflict, in_batches, locked_as
from accounts.services.keys import check_changeable

BY_HAND_FIELDS = ["suspended_at", "suspended_by", "suspension_note"]
# Each set of keys that are updated together counts as at least this many in a batch, for its own queries.
MIN_KEYS_PER_UPDATE = 10


def suspend_key(actor: Actor, key: Key, note: str = "") -> None:
    """Suspending it again changes nothing, unless the actor has more authority than whoever did so before."""
    with locked_as(actor, key) as actor:
        authority = rights.authority_over(actor, key)
        check_changeable(key, authority is not None, "suspend this key")
        if authority and authority > (key.suspended_by or 0):
            key.suspended_at, key.suspended_by, key.suspension_note = timezone.now(), authority, note
            key.clean_fields()
            key.save(update_fields=BY_HAND_FIELDS)
            after = {"reason": key.suspended_for, "note": note}
            audit.record(actor, "key.suspended", key, within=key.team, after=after)
            announce(Change("key", key.id))


def resume_key(actor: Actor, key: Key) -> None:
    """Lifts a suspension that was made by hand. One for a lost role ends only when the role is regained."""
    with locked_as(actor, key) as actor:
        check_changeable(key, rights.may_suspend_key(actor, key), "resume this key")
        action = f"resume this key, which {key.get_suspended_by_display()} suspended"
        rights.require(rights.may_resume_key(actor, key), action)
        if key.suspended_at:
            before = {"reason": key.suspended_for, "note": key.suspension_note}
            key.suspended_at, key.suspended_by, key.suspension_note = None, None, ""
            key.save(update_fields=BY_HAND_FIELDS)
            audit.record(actor, "key.resumed", key, within=key.team, before=before)
            announce(Change("key", key.id))
        elif key.role_problem:
            raise conflict("id", f"Nobody suspended this key by hand. {key.why_suspended}")


def recheck_keys(actor: Actor, *users: User) -> None:
    """Call it under the lock, after any change to these people's roles or groups."""
    in_batches(partial(recheck_batch, actor, [user.pk for user in users]))


def recheck_batch(actor: Actor, user_ids: Collection[int]) -> bool:
    """A `Batch` that suspends or resumes people's keys, as their roles now require."""
    room = BATCH_SIZE
    for user_id, alike, old, new in outdated_keys(Key.objects.filter(owner__in=user_ids)):
        keys = list(alike.prefetch_related("team__org")[:room])
        Key.objects.filter(pk__in=[key.pk for key in keys]).update(**new._asdict())
        if new.role_problem != old.role_problem:
            action = "key.suspended" if new.role_problem else "key.resumed"
            reasons = [{"reason": state.role_problem} if state.role_problem else None for state in (old, new)]
            audit.record_all(actor, [audit.Event(action, key, key.team, *reasons) for key in keys])
            announce(Change("user", str(user_id)))
        if (room := room - max(len(keys), MIN_KEYS_PER_UPDATE)) <= 0:
            return True
    return False


def outdated_keys(keys: QuerySet[Key]) -> Iterator[tuple[int, QuerySet[Key], RoleCheck, RoleCheck]]:
    """Yields an owner's ID, a set of their keys in one team, the check that those store, and the new one.

    A synthetic key needs no role, since each access token is checked against the `jwt` block.
    """
    owned = keys.filter(revoked_at=None, owner__isnull=False, secret_hash__isnull=False)
    kinds = list(owned.values_list("owner", "team__org__name", "team__name", *RoleCheck._fields).distinct())
    held = held_roles.roles_held(owned.values_list("owner", flat=True).distinct()) if kinds else {}
    for owner, org, team, *stored in kinds:
        old = RoleCheck(*stored)
        if (new := held_roles.check_owner_roles(held[owner], org, team, old.required_access)) != old:
            yield owner, owned.filter(owner=owner, team__name=team, **old._asdict()), old, new
