"""Remembers the groups that each identity provider vouched for, so that keys end when the groups do.

`org` is the organisation whose provider it is, or None for the gateway's own.
"""

from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import Any

from django.utils import timezone

from accounts import held_roles
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Organisation, ProviderGroups, Team, User
from accounts.roles import Role
from accounts.services import suspension
from accounts.services.base import locked_transaction

SSO, JWT = ProviderGroups.Source.SSO, ProviderGroups.Source.JWT
# A provider says nothing of someone who never signs in, so what it last said counts for this long.
LIFETIME = timedelta(days=90)
NOTICE = timedelta(days=14)


def note_sign_in(
    actor: Actor, org: Organisation | None, user: User, matched: Mapping[str, list[str]], unknown: set[str]
) -> None:
    """`unknown` names the claims that did not arrive. Their groups are neither lost nor renewed."""
    with locked_transaction():
        known = user.provider_groups.filter(source=SSO, org=org).first()
        if known and unknown & known.claims.keys():
            _keep(org, user, lambda claim, value: claim in unknown or value in matched.get(claim, ()))
            known.refresh_from_db()
            known.claims |= matched
            known.save()
        else:
            _keep(org, user, lambda claim, value: value in matched.get(claim, ()))
            _renew(org, user, SSO, {"claims": matched} if matched else None)
        # Someone with no key of their own may still call through a front end.
        announce(Change("user", str(user.pk)))
        suspension.recheck_keys(actor, user)


def note_access_token(
    actor: Actor, org: Organisation | None, user: User, team: Team | None, matched: Mapping[str, list[str]]
) -> None:
    """`team` is None if no `map` block matched. While nothing changes, it writes once a day."""
    known = (
        user.provider_groups.filter(source=JWT, org=org).values_list("team", "claims", "lapses_at").first()
    )
    if known != ((team.pk, matched, _next_lapse()) if team else None):
        with locked_transaction():
            _renew(org, user, JWT, {"team": team, "claims": matched} if team else None)
            suspension.recheck_keys(actor, user)


def withdraw(user: User, role: str, team: Team) -> None:
    """For a role that SCIM took away. That is newer than what a sign-in or a token said of the same role."""
    for org in (None, team.org):
        _drop_groups_giving(org, user, role, team)
    # A `map` block makes a member, so losing a viewer's role says nothing about it.
    if role != Role.VIEWER:
        user.provider_groups.filter(team=team).delete()


def forget(actor: Actor, user: User) -> None:
    user.provider_groups.all().delete()
    suspension.recheck_keys(actor, user)


def _drop_groups_giving(org: Organisation | None, user: User, role: str, team: Team) -> None:
    blocks = [block for block in held_roles.role_blocks(org) if (block.role, block.team) == (role, team.name)]
    _keep(org, user, lambda claim, value: not any(held_roles.matches(each, claim, value) for each in blocks))


def _keep(org: Organisation | None, user: User, is_kept: Callable[[str, str], bool]) -> None:
    """Drops the other groups of the person's last sign-in, and of their open sessions."""
    sessions = user.sessions.filter(org=org).exclude(claims={})
    holders: list[Any] = [*user.provider_groups.filter(source=SSO, org=org), *sessions]
    for holder in holders:
        kept = {
            claim: [value for value in values if is_kept(claim, value)]
            for claim, values in holder.claims.items()
        }
        if kept != holder.claims:
            holder.claims = {claim: values for claim, values in kept.items() if values}
            holder.save(update_fields=["claims"])


def _renew(org: Organisation | None, user: User, source: str, groups: dict[str, Any] | None) -> None:
    if groups is None:
        user.provider_groups.filter(source=source, org=org).delete()
    else:
        renewed = {"lapses_at": _next_lapse(), "notice_given": False}
        ProviderGroups.objects.update_or_create(user=user, source=source, org=org, defaults=groups | renewed)


def _next_lapse() -> datetime:
    """The end of the day, so that further sign-ins on one day rewrite no key."""
    return (timezone.now() + LIFETIME + timedelta(days=1)).replace(hour=0, minute=0, second=0, microsecond=0)
