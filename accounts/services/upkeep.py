"""Ends the access that time or the configuration has ended, and finishes batches that were cut short."""

from datetime import timedelta
from functools import partial

from django.utils import timezone

from accounts import mail
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Invitation, Key, RoleBinding, Team
from accounts.services import cascade, notices, restrictions, suspension
from accounts.services.base import BATCH_SIZE, run_batches
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job

INTERVAL_SECONDS = 600
MEMBERSHIP_INTERVAL_SECONDS = 5
DEADLINE_SECONDS = 300
# A lead can see for this long who never came, and invite them again.
EXPIRED_INVITATIONS_KEPT = timedelta(days=30)

_ACTOR = Actor.operator("access review", "system")


def jobs() -> list[Job]:
    async def review() -> None:
        for work in (review_access, delete_old, give_notices):
            await run_query(work, deadline=DEADLINE_SECONDS)

    end = partial(run_query, end_memberships, deadline=DEADLINE_SECONDS)
    return [
        Job("review-access", review, INTERVAL_SECONDS, on_one_replica=True),
        Job("end-memberships", end, MEMBERSHIP_INTERVAL_SECONDS, on_one_replica=True),
        mail.job(),
    ]


def review_access() -> None:
    """Finds what to change before it takes the write lock, so a run that finds nothing blocks nobody."""
    if (leftovers := cascade.leftovers_of(None)).exist():
        run_batches(partial(cascade.end_leftovers, _ACTOR, leftovers))
    for owner in {owner for owner, *_ in suspension.outdated_keys(Key.objects.all())}:
        run_batches(partial(suspension.recheck_batch, _ACTOR, [owner]))
    for team in Team.objects.exclude(member_limits={}):
        if restrictions.keys_over_member_limits(team).exists():
            run_batches(partial(restrictions.lower_keys, _ACTOR, team))


def end_memberships() -> None:
    ended = RoleBinding.objects.filter(ends_at__lte=timezone.now())

    def batch() -> bool:
        found = list(ended.select_related("user")[:BATCH_SIZE])
        cascade.remove_roles(_ACTOR, ended.filter(pk__in=[held.pk for held in found]))
        for held in found:
            announce(Change("user", str(held.user_id)))
        suspension.recheck_keys(_ACTOR, *(held.user for held in found))
        return len(found) == BATCH_SIZE

    if ended.exists():
        run_batches(batch)


def give_notices() -> None:
    notices.give_notices(_ACTOR)


def delete_old() -> None:
    mail.delete_old()
    if (old := Invitation.objects.filter(expires_at__lt=timezone.now() - EXPIRED_INVITATIONS_KEPT)).exists():
        old.delete()
