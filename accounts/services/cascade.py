"""Ends the keys, tokens and roles of an account that is disabled or offboarded. Check the right first.

They stop as soon as the account is disabled. Each is then revoked or deleted, in batches, so that restoring
the account brings none of them back.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from accounts import audit
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import (
    AdminToken,
    Invitation,
    Key,
    Offboarding,
    Organisation,
    Project,
    RoleBinding,
    Team,
    User,
)
from accounts.models.tree import Account
from accounts.services.base import BATCH_SIZE, conflict, in_batches


class Leftovers(NamedTuple):
    """The projects, keys and roles of disabled accounts and offboarded people that no batch has ended yet."""

    projects: QuerySet[Project]
    keys: QuerySet[Key]
    roles: QuerySet[RoleBinding]

    def exist(self) -> bool:
        return any(rows.exists() for rows in (self.projects, self.keys, self.roles))


def disable(actor: Actor, accounts: Sequence[Organisation | Team | Project]) -> None:
    """The accounts must all be of one kind."""
    _stamp(accounts, "disabled_at")
    Invitation.objects.filter(team__in=[team for team in accounts if isinstance(team, Team)]).delete()
    events = [
        audit.Event("project.disabled", account, account.team)
        if isinstance(account, Project)
        else audit.Event(f"{account.kind}.disabled", account, account)
        for account in accounts
    ]
    audit.record_all(actor, events)


def empty(actor: Actor, account: Account) -> None:
    """Ends a disabled account's projects, keys and roles.

    Call `announce` first: it acts on commit, and would otherwise wait for all the later batches.
    """
    in_batches(partial(end_leftovers, actor, leftovers_of(account)))


def check_finished(account: Account) -> None:
    if leftovers_of(account).exist():
        raise conflict("name", f"The keys and roles of {account} are still being ended. Try again shortly.")


def restore(account: Account) -> None:
    """Save it afterwards."""
    check_finished(account)
    account.last_disabled_at, account.disabled_at = account.disabled_at, None


def leftovers_of(account: Account | None) -> Leftovers:
    """With None, the leftovers of every account."""
    nothing = Q(pk__in=[])
    match account:
        case Organisation():
            projects, keys, roles = (
                Q(team__org=account),
                Q(team__org=account),
                Q(team__org=account) | Q(org=account),
            )
        case Team():
            projects = keys = roles = Q(team=account)
        case Project():
            projects, keys, roles = nothing, Q(project=account), nothing
        case User():
            projects, keys, roles = nothing, Q(owner=account), Q(user=account)
        case _:
            projects = keys = roles = Q()
    in_force = Offboarding.objects.in_force()
    owner_left = in_force.filter(user=OuterRef("owner"), org=OuterRef("team__org"))
    holder_left = in_force.filter(
        Q(org=OuterRef("org")) | Q(org=OuterRef("team__org")), user=OuterRef("user")
    )
    return Leftovers(
        Project.objects.filter(projects, _any_disabled("team"), disabled_at=None),
        _revocable(Key.objects.filter(keys, _any_disabled("team", "project", "owner") | Exists(owner_left))),
        RoleBinding.objects.filter(roles, _any_disabled("org", "team", "user") | Exists(holder_left)),
    )


def end_leftovers(actor: Actor, leftovers: Leftovers) -> bool:
    """A `Batch` that disables, revokes and deletes some of them."""
    projects = list(leftovers.projects.select_related("team__org")[:BATCH_SIZE])
    disable(actor, projects)
    more_keys = _revoke_some(actor, leftovers.keys)
    return more_keys | (BATCH_SIZE in (len(projects), remove_roles(actor, leftovers.roles[:BATCH_SIZE])))


def revoke_keys(actor: Actor, keys: QuerySet[Key]) -> None:
    in_batches(partial(_revoke_some, actor, _revocable(keys)))


def revoke(actor: Actor, keys: Sequence[Key]) -> None:
    _stamp(keys, "revoked_at")
    audit.record_all(actor, [audit.Event("key.revoked", key, key.team, {"name": key.name}) for key in keys])


def revoke_tokens(actor: Actor, tokens: QuerySet[AdminToken]) -> None:
    def batch() -> bool:
        found = list(tokens.filter(revoked_at=None).select_related("user")[:BATCH_SIZE])
        _stamp(found, "revoked_at")
        events = [
            audit.Event("token.revoked", token, before={"name": token.name, "user": token.user})
            for token in found
        ]
        audit.record_all(actor, events)
        return len(found) == BATCH_SIZE

    in_batches(batch)


def remove_roles(actor: Actor, bindings: QuerySet[RoleBinding]) -> int:
    """Returns how many there were."""
    found = list(bindings.select_related("user", "org", "team__org"))
    events = [
        audit.Event("user.role_removed", held.user, held.scope, {"role": held.role, "source": held.source})
        for held in found
    ]
    audit.record_all(actor, events)
    return RoleBinding.objects.filter(pk__in=[held.pk for held in found]).delete()[0]


def _revocable(keys: QuerySet[Key]) -> QuerySet[Key]:
    """Skips synthetic keys: they cannot be reissued, and do not work while their account is disabled."""
    return keys.filter(revoked_at=None).exclude(secret_hash=None)


def _revoke_some(actor: Actor, keys: QuerySet[Key]) -> bool:
    found = list(keys.prefetch_related("team__org")[:BATCH_SIZE])
    revoke(actor, found)
    # An offboarded person's keys work until they are revoked, unlike those of a disabled account.
    for owner in {key.owner_id for key in found if key.owner_id and not key.team.disabled}:
        announce(Change("user", str(owner)))
    return len(found) == BATCH_SIZE


def _any_disabled(*relations: str) -> Q:
    return Q(*[(f"{relation}__disabled_at__isnull", False) for relation in relations], _connector=Q.OR)


def _stamp(rows: Sequence[Any], field: str) -> None:
    """Sets the field to the present time, in the rows and in the database."""
    now = timezone.now()
    for row in rows:
        setattr(row, field, now)
    if rows:
        type(rows[0]).objects.filter(pk__in=[row.pk for row in rows]).update(**{field: now})
