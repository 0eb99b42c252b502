"""Notes that an address is a person's, which turns the invitations to it into memberships."""

from collections.abc import Iterable

from django.utils import timezone

from accounts import audit, held_roles
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Address, Invitation, Organisation, RoleBinding, User
from accounts.models.addresses import MAX_ADDRESS_LENGTH
from accounts.services import suspension
from accounts.services.base import locked_transaction
from llmflow.core.spelling import lower_case


def prove(
    actor: Actor, user: User, address: str, org: Organisation | None, source: str = Address.Source.PROVIDER
) -> None:
    """`org` is the organisation whose provider vouches, or None for the gateway's own provider and for mail.

    An empty address withdraws what that source said before. It reads first, so that a sign-in which brings
    nothing new waits for no writer.
    """
    address = lower_case(address) if "@" in address and len(address) <= MAX_ADDRESS_LENGTH else ""
    known = user.addresses.filter(source=source, org=org)
    if (known.values_list("address", flat=True).first() or "") != address:
        with locked_transaction():
            known.delete()
            if address:
                user.addresses.create(address=address, source=source, org=org, proven_at=timezone.now())
            announce(Change("user", str(user.pk)))
    waiting = Invitation.objects.live().filter(address=address).select_related("team__org", "invited_by")
    waiting = waiting.filter(team__org=org) if org else waiting
    waiting = waiting.exclude(team__org__in=user.offboardings.in_force().values("org"))
    if address and not user.disabled and standing(waiting):
        with locked_transaction():
            admit(actor, user, standing(waiting.all()))


def standing(invitations: Iterable[Invitation]) -> list[Invitation]:
    """Those whose sender is still an admin of the team, or a leaver could have kept a way back in."""
    invitations = list(invitations)
    senders = {each.invited_by for each in invitations}
    held = held_roles.roles_held([user.pk for user in senders if user and not user.disabled])
    return [
        each
        for each in invitations
        if not each.invited_by_id
        or held_roles.administers(held[each.invited_by_id], each.team.org.name, each.team.name)
    ]


def admit(actor: Actor, user: User, invitations: Iterable[Invitation]) -> None:
    """Call it under the lock, once the person has shown that the invitations are for them."""
    for invitation in invitations:
        team, role, source = invitation.team, invitation.role, RoleBinding.Source.MANUAL
        binding, _ = user.bindings.get_or_create(role=role, team=team, org=None, source=source)
        if invitation.ends_at or binding.has_ended:
            binding.ends_at = invitation.ends_at
            binding.save(update_fields=["ends_at"])
        after: dict[str, object] = {"role": role, "source": source, "invitation": invitation.id}
        after |= {"ends_at": binding.ends_at} if binding.ends_at else {}
        audit.record(actor, "user.role_granted", user, within=team, after=after)
        invitation.delete()
    announce(Change("user", str(user.pk)))
    suspension.recheck_keys(actor, user)
