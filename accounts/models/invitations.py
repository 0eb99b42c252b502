import secrets
from typing import Self

from django.db import models
from django.utils import timezone

from accounts.models.addresses import MAX_ADDRESS_LENGTH
from accounts.models.people import User
from accounts.models.tree import Team
from accounts.roles import Role, RoleHolder


def new_invitation_id() -> str:
    return f"inv-{secrets.token_hex(8)}"


class InvitationQuerySet(models.QuerySet["Invitation"]):
    def visible_to(self, actor: RoleHolder) -> Self:
        return self.filter(team__in=Team.objects.readable_by(actor))

    def live(self) -> Self:
        return self.filter(expires_at__gt=timezone.now(), team__disabled_at=None, team__org__disabled_at=None)


class Invitation(models.Model):
    """A role in a team for whoever proves an address. It is deleted once accepted or withdrawn."""

    id = models.CharField(primary_key=True, max_length=64, default=new_invitation_id, editable=False)
    # In lower case.
    address = models.CharField(max_length=MAX_ADDRESS_LENGTH, db_index=True)
    team = models.ForeignKey(Team, models.CASCADE, related_name="invitations")
    role = models.CharField(max_length=16, choices=Role)
    # When the membership will end.
    ends_at = models.DateTimeField(null=True, blank=True)
    # Who sent it last, and has seen its link unless that was mailed. Null for the operator.
    invited_by = models.ForeignKey(User, models.CASCADE, null=True, blank=True, related_name="+")
    secret_hash = models.CharField(max_length=64, unique=True, editable=False)
    # Only a link that went to the mailbox, and to nobody else, proves the address.
    is_mailed = models.BooleanField(default=False)
    sent_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField(db_index=True)

    objects = InvitationQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "address"], name="invited_once_to_a_team")]

    def __str__(self) -> str:
        return self.id

    @property
    def has_ended(self) -> bool:
        return self.ends_at is not None and self.ends_at <= timezone.now()
