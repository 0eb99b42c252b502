"""Suspends and resumes keys: by hand, and as their owners lose and regain roles."""

from collections.abc import Collection, Iterator
from functools import partial

from django.db.models import QuerySet
from django.utils import timezone

from accounts import audit, rights, standing
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Key, User
from accounts.services.base import BATCH_SIZE, conflict, in_batches, locked_as
from accounts.services.keys import check_changeable
from accounts.standing import Standing

BY_HAND = ["suspended_at", "suspended_by", "suspension_note"]
# The queries for one person's keys in one team take about as long as changing this many keys.
KEYS_PER_ROUND = 10


def suspend_key(actor: Actor, key: Key, note: str = "") -> None:
    """Suspending it again changes nothing, unless the actor outranks whoever did so before."""
    with locked_as(actor, key) as actor:
        rank = rights.rank_over(actor, key)
        check_changeable(key, rank is not None, "suspend this key")
        if rank and rank > (key.suspended_by or 0):
            key.suspended_at, key.suspended_by, key.suspension_note = timezone.now(), rank, note
            key.clean_fields()
            key.save(update_fields=BY_HAND)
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
            key.save(update_fields=BY_HAND)
            audit.record(actor, "key.resumed", key, within=key.team, before=before)
            announce(Change("key", key.id))
        elif key.role_problem:
            raise conflict("id", f"Nobody suspended this key by hand. {key.why_suspended}")


def follow_roles(actor: Actor, *users: User) -> None:
    """Call it under the lock, after any change to these people's roles or groups."""
    in_batches(partial(adjust_keys, actor, [user.pk for user in users]))


def adjust_keys(actor: Actor, user_ids: Collection[int]) -> bool:
    """A `Batch` that brings people's keys into line with their roles."""
    room = BATCH_SIZE
    for user_id, alike, old, new in out_of_line(Key.objects.filter(owner__in=user_ids)):
        keys = list(alike.prefetch_related("team__org")[:room])
        Key.objects.filter(pk__in=[key.pk for key in keys]).update(**new._asdict())
        if new.role_problem != old.role_problem:
            action = "key.suspended" if new.role_problem else "key.resumed"
            reasons = [{"reason": state.role_problem} if state.role_problem else None for state in (old, new)]
            audit.record_all(actor, [audit.Event(action, key, key.team, *reasons) for key in keys])
            announce(Change("user", str(user_id)))
        if (room := room - max(len(keys), KEYS_PER_ROUND)) <= 0:
            return True
    return False


def out_of_line(keys: QuerySet[Key]) -> Iterator[tuple[int, QuerySet[Key], Standing, Standing]]:
    """Each owner with keys of theirs that are alike, the standing that those have, and the one that is due.

    A synthetic key needs no role, since each access token is checked against the `jwt` block.
    """
    owned = keys.filter(revoked_at=None, owner__isnull=False, secret_hash__isnull=False)
    kinds = list(owned.values_list("owner", "team__org__name", "team__name", *Standing._fields).distinct())
    held = standing.roles_held(owned.values_list("owner", flat=True).distinct()) if kinds else {}
    for owner, org, team, *stored in kinds:
        old = Standing(*stored)
        if (new := standing.judge(held[owner], org, team, old.needs_reach)) != old:
            yield owner, owned.filter(owner=owner, team__name=team, **old._asdict()), old, new
