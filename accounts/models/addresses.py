"""People's e-mail addresses, each with whose word it rests on."""

from collections.abc import Iterable
from typing import Self

from django.db import models
from django.db.models import Q
from django.db.models.functions import Coalesce
from django.utils import timezone

from accounts.models.people import User
from accounts.models.tree import Organisation

MAX_ADDRESS_LENGTH = 254


class AddressQuerySet(models.QuerySet["Address"]):
    def valid_in(self, org: Organisation | None) -> Self:
        """An organisation's provider can claim any address, so its word counts only there."""
        return self.filter(Q(org=None) | Q(org=org))

    def holders(self, addresses: Iterable[str]) -> dict[str, User]:
        """Whose each lower-case address is. Of several people, the one in service who proved it last."""
        found = self.filter(address__in=addresses).select_related("user").order_by("proven_at")
        return {each.address: each.user for each in sorted(found, key=lambda each: not each.user.disabled)}

    def of(self, users: Iterable[User | int]) -> dict[int, str]:
        """Where each person's mail goes, by their primary key: the address that they proved last."""
        found = self.filter(user__in=list(users)).order_by("proven_at", "pk")
        return dict(found.values_list("user", "address"))


class Address(models.Model):
    """An address that is proven to be a person's. A new one replaces the last from the same source."""

    class Source(models.TextChoices):
        PROVIDER = "provider", "Verified by the identity provider"
        SCIM = "scim", "Sent by SCIM"
        MAIL = "mail", "Proven by a mailed link"

    user = models.ForeignKey(User, models.CASCADE, related_name="addresses")
    # In lower case.
    address = models.CharField(max_length=MAX_ADDRESS_LENGTH, db_index=True)
    source = models.CharField(max_length=16, choices=Source)
    # The organisation whose provider vouched for it. Null for the gateway's own provider, and for mail.
    org = models.ForeignKey(Organisation, models.CASCADE, null=True, blank=True, related_name="+")
    proven_at = models.DateTimeField(default=timezone.now)

    objects = AddressQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint("user", "source", Coalesce("org", 0), name="one_address_from_a_source")
        ]

    def __str__(self) -> str:
        return self.address
