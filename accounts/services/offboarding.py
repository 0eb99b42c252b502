"""Takes a person out of one organisation, and leaves them what they have in any other."""

from typing import NamedTuple

from django.db.models import Q, QuerySet
from django.utils import timezone

from accounts import audit, held_roles, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Invitation, Key, Offboarding, Organisation, RoleBinding, User
from accounts.models.keys import KeyQuerySet, RoleProblem
from accounts.roles import ScopedRole
from accounts.services import cascade
from accounts.services.base import conflict, locked_as


class Ties(NamedTuple):
    """What a person has in an organisation."""

    stored_roles: QuerySet[RoleBinding]
    group_roles: list[ScopedRole]
    keys: KeyQuerySet
    synthetic_keys: KeyQuerySet
    # Those to one of their addresses, and those that they sent, whose links they may have seen.
    invitations: QuerySet[Invitation]
    # Not their own, so these go on working until they are rotated.
    known_keys: KeyQuerySet


def ties_of(user: User, org: Organisation) -> Ties:
    teams = set(org.teams.values_list("name", flat=True))
    from_groups = {role.scoped for role in held_roles.roles_held([user.pk])[user.pk] if role.lapses_at}
    keys = user.keys.live().filter(team__org=org)
    theirs = Q(address__in=user.addresses.valid_in(org).values("address")) | Q(invited_by=user)
    return Ties(
        stored_roles=user.bindings.filter(Q(org=org) | Q(team__org=org)),
        group_roles=sorted(role for role in from_groups if role.org == org.name or role.team in teams),
        keys=keys.exclude(secret_hash=None),
        synthetic_keys=keys.filter(secret_hash=None),
        invitations=Invitation.objects.filter(theirs, team__org=org),
        known_keys=Key.objects.known_to(user).filter(team__org=org),
    )


def offboard(actor: Actor, user: User, org: Organisation) -> None:
    """Doing it twice is harmless."""
    with locked_as(actor, user, org) as actor:
        rights.require(rights.may_offboard(actor, org), f"offboard people from {org}")
        if user.offboardings.in_force().filter(org=org).exists():
            return
        ties = ties_of(user, org)
        anew = {"at": timezone.now(), "readmitted_at": None}
        Offboarding.objects.update_or_create(user=user, org=org, defaults=anew)
        audit.record(actor, "user.offboarded", user, within=org)
        withdrawn = [
            audit.Event("invitation.withdrawn", invitation, invitation.team, {"address": invitation.address})
            for invitation in ties.invitations.select_related("team__org")
        ]
        audit.record_all(actor, withdrawn)
        ties.invitations.delete()
        # Revoking it would bar their access tokens in other organisations too.
        ties.synthetic_keys.update(role_problem=RoleProblem.NO_ROLE)
        announce(Change("user", str(user.pk)))
        cascade.empty(actor, user)


def readmit(actor: Actor, user: User, org: Organisation) -> None:
    """Their groups count again. Roles that were granted by hand, keys and access tokens stay ended."""
    with locked_as(actor, user, org) as actor:
        rights.require(rights.may_offboard(actor, org), f"readmit people to {org}")
        if not (in_force := user.offboardings.in_force().filter(org=org)).exists():
            raise conflict("user", f"{user} is not offboarded from {org}.")
        cascade.check_finished(user)
        in_force.update(readmitted_at=timezone.now())
        audit.record(actor, "user.readmitted", user, within=org)
        announce(Change("user", str(user.pk)))
