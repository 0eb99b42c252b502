"""Accepts an invitation by its link. A mailed link proves the address; one that a lead saw proves nothing."""

import secrets
from typing import NamedTuple

from django.db.models import Q

from accounts import credentials
from accounts.actor import Actor
from accounts.identity.refusals import SignInRefused
from accounts.models import Address, Invitation, Team, User
from accounts.models.user_names import is_user_name
from accounts.roles import Role
from accounts.services import addresses, people
from accounts.services.base import locked_transaction
from llmflow.core.spelling import are_alike

ENDED = (
    "This invitation has been accepted, replaced or withdrawn, or has expired. "
    "If you accepted it, sign in. Otherwise ask the team's admin to send it again."
)


class Accepted(NamedTuple):
    user: User
    team: Team
    # Whether having had the link is enough to be signed in as them.
    opens_account: bool
    # Who else has seen the link.
    seen_by: User | None


def find(secret: str) -> Invitation:
    found = Invitation.objects.live().filter(secret_hash=credentials.digest(secret))
    if not (standing := addresses.standing(found.select_related("team__org", "invited_by"))):
        raise SignInRefused(ENDED, 404)
    return standing[0]


def accept(secret: str, signed_in: User | None, request_id: str) -> Accepted:
    """The role goes to whoever is signed in or, with nobody, to the address's account, which may be new."""
    actor = Actor.operator("invitation link", "system", request_id)
    with locked_transaction(signed_in):
        invitation = find(secret)
        if signed_in:
            user = signed_in
        elif invitation.is_mailed:
            user = _owner_of_mailbox(actor, invitation)
        else:
            user = _account_without_other_rights(actor, invitation)
        if user.disabled:
            raise SignInRefused(f"The account for {invitation.address} is out of service.")
        if user.offboardings.in_force().filter(org=invitation.team.org).exists():
            raise SignInRefused(
                f"You were offboarded from {invitation.team.org}. Its admins can readmit you."
            )
        # A link that was forwarded to someone must not give its mailbox a way into their account.
        is_theirs = _claims(user, invitation.address) if signed_in else not _was_set_up_by_an_admin(user)
        is_proof = invitation.is_mailed and is_theirs
        opens_account = is_theirs and (is_proof or not signed_in) and not user.has_provider
        addresses.admit(actor, user, [invitation])
        if is_proof:
            if user.is_unproven_guest and are_alike(user.name, invitation.address):
                people.confirm_name(actor, user)
            addresses.prove(actor, user, invitation.address, None, Address.Source.MAIL)
    seen_by = None if invitation.is_mailed else invitation.invited_by
    return Accepted(User.objects.get(pk=user.pk), invitation.team, opens_account, seen_by)


def _claims(user: User, address: str) -> bool:
    return are_alike(user.name, address) or user.addresses.filter(address=address).exists()


def _was_set_up_by_an_admin(user: User) -> bool:
    """Its roles were not given to a mailbox, and a lead's invitation must not make mail a way to them."""
    is_known_otherwise = user.name_is_unproven or user.has_provider or user.addresses.exists()
    return not is_known_otherwise and user.bindings.exists()


def _owner_of_mailbox(actor: Actor, invitation: Invitation) -> User:
    address = invitation.address
    for known in (Address.objects.valid_in(invitation.team.org), Address.objects.all()):
        if holder := known.holders([address]).get(address):
            return holder
    if not (namesake := User.objects.named(address).first()):
        return _new_person(actor, address)
    # At a provider, someone else may have chosen the name.
    is_chosen = namesake.name_is_unproven and namesake.has_provider
    return _new_person(actor, "") if is_chosen or not are_alike(namesake.name, address) else namesake


def _account_without_other_rights(actor: Actor, invitation: Invitation) -> User:
    address, team = invitation.address, invitation.team
    namesake = User.objects.named(address).first()
    if not Address.objects.filter(address=address).exists():
        if namesake is None:
            return _new_person(actor, address, is_unproven=True)
        within = Q(team=team, role__in=(Role.MEMBER, Role.VIEWER, invitation.role))
        elsewhere = (namesake.bindings.exclude(within), namesake.keys.exclude(team=team), namesake.addresses)
        is_theirs = namesake.is_unproven_guest and are_alike(namesake.name, address)
        if is_theirs and not any(rows.exists() for rows in elsewhere):
            # One holder at a time, so that none gains what another is given later.
            namesake.set_unusable_password()
            namesake.save(update_fields=["password"])
            return namesake
    raise SignInRefused(
        f"There is an account for {address} already, and this link cannot open it. Sign in first, "
        "and then open the link again. If you cannot, a gateway admin can make you a sign-in link."
    )


def _new_person(actor: Actor, name: str, is_unproven: bool = False) -> User:
    name = name if is_user_name(name) else f"guest-{secrets.token_hex(6)}"
    return people.create_user(actor, name, name_is_unproven=is_unproven)
