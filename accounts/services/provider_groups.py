"""Remembers the groups that the identity provider vouched for, so that keys end when the groups do."""

from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import Any

from django.utils import timezone

from accounts import held_roles
from accounts.actor import Actor
from accounts.models import ProviderGroups, Team, User
from accounts.roles import Role
from accounts.services import suspension
from accounts.services.base import locked_transaction

SSO, JWT = ProviderGroups.Source.SSO, ProviderGroups.Source.JWT
# A provider says nothing of someone who never signs in, so what it last said counts for this long.
LIFETIME = timedelta(days=90)
NOTICE = timedelta(days=14)


def note_sign_in(actor: Actor, user: User, matched: Mapping[str, list[str]], unknown: set[str]) -> None:
    """`unknown` names the claims that did not arrive. Their groups are neither lost nor renewed."""
    with locked_transaction():
        known = user.provider_groups.filter(source=SSO).first()
        if known and unknown & known.claims.keys():
            _keep(user, lambda claim, value: claim in unknown or value in matched.get(claim, ()))
            known.refresh_from_db()
            known.claims |= matched
            known.save()
        else:
            _keep(user, lambda claim, value: value in matched.get(claim, ()))
            _renew(user, SSO, {"claims": matched} if matched else None)
        suspension.recheck_keys(actor, user)


def note_access_token(actor: Actor, user: User, team: Team | None, matched: Mapping[str, list[str]]) -> None:
    """`team` is None if no `map` block matched. While nothing changes, it writes once a day."""
    known = user.provider_groups.filter(source=JWT).values_list("team", "claims", "lapses_at").first()
    if known != ((team.pk, matched, _next_lapse()) if team else None):
        with locked_transaction():
            _renew(user, JWT, {"team": team, "claims": matched} if team else None)
            suspension.recheck_keys(actor, user)


def withdraw(user: User, role: str, team: Team) -> None:
    """For a role that SCIM took away. That is newer than what a sign-in or a token said of the same role."""
    blocks = [block for block in held_roles.role_blocks() if (block.role, block.team) == (role, team.name)]
    _keep(user, lambda claim, value: not any(held_roles.matches(block, claim, value) for block in blocks))
    # A `map` block makes a member, so losing a viewer's role says nothing about it.
    if role != Role.VIEWER:
        user.provider_groups.filter(team=team).delete()


def forget(actor: Actor, user: User) -> None:
    user.provider_groups.all().delete()
    suspension.recheck_keys(actor, user)


def _keep(user: User, is_kept: Callable[[str, str], bool]) -> None:
    """Drops the other groups of the person's last sign-in, and of their open sessions."""
    holders: list[Any] = [*user.provider_groups.filter(source=SSO), *user.sessions.exclude(claims={})]
    for holder in holders:
        kept = {
            claim: [value for value in values if is_kept(claim, value)]
            for claim, values in holder.claims.items()
        }
        if kept != holder.claims:
            holder.claims = {claim: values for claim, values in kept.items() if values}
            holder.save(update_fields=["claims"])


def _renew(user: User, source: str, groups: dict[str, Any] | None) -> None:
    if groups is None:
        user.provider_groups.filter(source=source).delete()
    else:
        renewed = {"lapses_at": _next_lapse(), "notice_given": False}
        ProviderGroups.objects.update_or_create(user=user, source=source, defaults=groups | renewed)


def _next_lapse() -> datetime:
    """The end of the day, so that further sign-ins on one day rewrite no key."""
    return (timezone.now() + LIFETIME + timedelta(days=1)).replace(hour=0, minute=0, second=0, microsecond=0)
