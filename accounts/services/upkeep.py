"""Ends the access that time or the configuration has ended, and finishes batches that were cut short."""

import logging
from dataclasses import replace
from functools import partial

from django.utils import timezone

from accounts import audit
from accounts.actor import Actor
from accounts.models import Key, ProviderGroups, Team
from accounts.services import cascade, restrictions, suspension
from accounts.services.base import locked_transaction, run_batches
from accounts.services.provider_groups import NOTICE
from llmflow.core import config
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job
from llmflow.core.mail import MailNotSent, Undeliverable, send_mail

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 600
DEADLINE_SECONDS = 300
MAX_NOTICES_PER_RUN = 100
MAX_KEYS_NAMED = 20

_ACTOR = Actor.operator("access review", "system")


def job() -> Job:
    async def work() -> None:
        await run_query(review_access, deadline=DEADLINE_SECONDS)
        await run_query(give_notices, deadline=DEADLINE_SECONDS)

    return Job("review-access", work, INTERVAL_SECONDS, on_one_replica=True)


def review_access() -> None:
    """Finds what to change before it takes the write lock, so a run that finds nothing blocks nobody."""
    if (leftovers := cascade.leftovers_of(None)).exist():
        run_batches(partial(cascade.end_leftovers, _ACTOR, leftovers))
    for owner in {owner for owner, *_ in suspension.outdated_keys(Key.objects.all())}:
        run_batches(partial(suspension.recheck_batch, _ACTOR, [owner]))
    for team in Team.objects.exclude(member_limits={}):
        if restrictions.keys_over_member_limits(team).exists():
            run_batches(partial(restrictions.lower_keys, _ACTOR, team))


def give_notices() -> None:
    """Tells each person once that their keys are about to lapse. Mail is retried if that may help."""
    soon = Key.objects.live().filter(lapses_at__lte=timezone.now() + NOTICE, owner__deactivated_at=None)
    due = ProviderGroups.objects.filter(
        notice_given=False, lapses_at__lte=timezone.now() + NOTICE, user__in=soon.values("owner")
    )
    for groups in due.select_related("user").order_by("?")[:MAX_NOTICES_PER_RUN]:
        keys = list(soon.filter(owner=groups.user).select_related("team__org")[:MAX_KEYS_NAMED])
        try:
            mailed = _mail(groups, keys)
        except MailNotSent as error:
            logger.error("cannot tell %s that their keys will lapse: %s", groups.user, error)
            if not isinstance(error, Undeliverable):
                # The relay may be down, and waiting for it once for each person would take too long.
                return
            mailed = False
        with locked_transaction():
            if due.filter(pk=groups.pk).update(notice_given=True):
                after = {"lapses_at": groups.lapses_at, "mailed": mailed}
                teams = {key.team for key in keys}
                events = [
                    audit.Event("user.lapse_announced", groups.user, team, after=after) for team in teams
                ]
                audit.record_all(_ACTOR, events)


def _mail(groups: ProviderGroups, keys: list[Key]) -> bool:
    active = config.current()
    smtp = active.alerts.smtp
    # Only an address that the provider verified, since a name may be anyone's address.
    address = groups.user.identities.exclude(address="").values_list("address", flat=True).last()
    if not (smtp and address and keys):
        return False
    day = f"{groups.lapses_at:%Y-%m-%d}"
    if groups.source == ProviderGroups.Source.SSO and active.sso:
        remedy = f"sign in at {active.sso.redirect_url.removesuffix('callback')}login?next=/console/"
    else:
        remedy = "call the gateway with an access token"
    listed = "\n".join(f"  {key.id} in {key.team}" for key in keys)
    body = (
        f"Your keys depend on your groups at your institution, which the gateway has not seen lately.\n"
        f"They will be suspended at the start of {day} (UTC). Among them are:\n\n{listed}\n\n"
        f"To keep them, or to resume them afterwards, {remedy}\n"
    )
    send_mail(
        replace(smtp, to=(address,)), active, f"Your keys lapse on {day}", body, f"lapse-{groups.pk}-{day}"
    )
    return True
