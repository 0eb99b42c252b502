"""Refuses access tokens from before their holder's access ended. The gateway cannot revoke them."""

from datetime import datetime

from django.db.models import Max

from accounts.identity.refusals import SignInRefused
from accounts.models import Erasure, Key, Offboarding


def check(key: Key, issued_at: float) -> None:
    """Takes the token's synthetic key. Restoring an account, or readmitting a person, revives no token."""
    accounts = filter(None, (key.owner, key.project, key.team, key.team.org))
    endings = [account.last_disabled_at for account in accounts]
    endings += Offboarding.objects.filter(user=key.owner, org=key.team.org).values_list("at", flat=True)
    if any(_is_before(issued_at, ending) for ending in endings):
        raise SignInRefused(f"it was issued before the access of {key} was ended")


def check_newcomer(issued_at: float) -> None:
    if predates_an_erasure(issued_at):
        raise SignInRefused("it would create a person, and was issued before the last erasure")


def predates_an_erasure(issued_at: float) -> bool:
    """Nothing tells an erased person's token from a newcomer's, and it would bring their name back."""
    return _is_before(issued_at, Erasure.objects.filter(had_identity=True).aggregate(last=Max("at"))["last"])


def _is_before(issued_at: float, ending: datetime | None) -> bool:
    return ending is not None and issued_at <= ending.timestamp()
