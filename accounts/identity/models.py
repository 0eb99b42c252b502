from datetime import timedelta
from typing import Self

from django.db import models
from django.utils import timezone

from accounts import credentials
from accounts.models import AdminToken, Organisation, User

LINK_REQUEST_LIFETIME = timedelta(days=14)


class Session(models.Model):
    """One browser's sign-in. Without a user, it is the operator's."""

    class Method(models.TextChoices):
        SSO = "sso", "Single sign-on"
        TOKEN = "token", "Admin token"
        MASTER_KEY = "master_key", "Master key"
        LINK = "link", "One-time link"

    secret_hash = models.CharField(primary_key=True, max_length=64, editable=False)
    method = models.CharField(max_length=16, choices=Method)
    user = models.ForeignKey(User, models.CASCADE, null=True, blank=True, related_name="sessions")
    token = models.ForeignKey(AdminToken, models.CASCADE, null=True, blank=True, related_name="+")
    # Who made the one-time link that began it.
    link_made_by = models.ForeignKey(User, models.CASCADE, null=True, blank=True, related_name="+")
    # The organisation at whose provider it began. Null for the gateway's own provider, and for other methods.
    org = models.ForeignKey(Organisation, models.CASCADE, null=True, blank=True, related_name="+")
    # An HMAC of the master key, or of the person's password field. The session ends when that changes.
    fingerprint = models.CharField(max_length=64)
    # The claims that matched a `role` block. Roles are derived on each request, so edited blocks apply.
    claims = models.JSONField(default=dict, blank=True)
    # The ID token, which providers ask for at sign-out. Its key is the cookie, which only the browser has.
    sealed_id_token = models.TextField(blank=True)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return f"{self.user or 'the operator'} by {self.method}"


class LoginLink(models.Model):
    """A one-time link that signs in as its user or, without one, as the operator."""

    secret_hash = models.CharField(primary_key=True, max_length=64, editable=False)
    user = models.ForeignKey(User, models.CASCADE, null=True, blank=True, related_name="+")
    made_by = models.ForeignKey(User, models.CASCADE, null=True, blank=True, related_name="+")
    fingerprint = models.CharField(max_length=64)
    expires_at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return f"for {self.user or 'the operator'}"


class SpentState(models.Model):
    """An OAuth `state` that has been used. It is kept until it expires, so that it cannot be replayed."""

    state_hash = models.CharField(primary_key=True, max_length=64, editable=False)
    expires_at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return self.state_hash


class Identity(models.Model):
    """Ties a person to their subject at one provider. Providers change and reuse names, but not subjects."""

    issuer = models.CharField(max_length=512)
    subject = models.CharField(max_length=255)
    user = models.ForeignKey(User, models.CASCADE, related_name="identities")
    # The last e-mail address that the provider said it had verified, in lower case.
    address = models.CharField(max_length=254, blank=True)
    # Set when SCIM deletes the person: a hash of their externalId, to recognise them if they are re-created.
    deleted_as = models.CharField(max_length=64, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["issuer", "subject"], name="one_person_for_a_subject"),
            models.UniqueConstraint(fields=["issuer", "user"], name="one_subject_for_a_person"),
        ]

    def __str__(self) -> str:
        return f"{self.subject} at {self.issuer}"


class LinkRequestQuerySet(models.QuerySet["LinkRequest"]):
    def live(self) -> Self:
        return self.filter(created_at__gt=timezone.now() - LINK_REQUEST_LIFETIME)


class LinkRequest(models.Model):
    """A sign-in or a SCIM push that brought a person's name, and no proof of being them."""

    class Source(models.TextChoices):
        SIGN_IN = "sign_in", "A sign-in"
        SCIM = "scim", "SCIM"

    id = models.CharField(primary_key=True, max_length=32, editable=False)
    source = models.CharField(max_length=16, choices=Source)
    user = models.ForeignKey(User, models.CASCADE, related_name="link_requests")
    name = models.CharField(max_length=128)
    # The organisation whose provider brought the name, or null for the gateway's own.
    org = models.ForeignKey(Organisation, models.CASCADE, null=True, blank=True, related_name="+")
    # A push has no issuer, and its externalId stands as the subject.
    issuer = models.CharField(max_length=512, blank=True)
    subject = models.TextField(blank=True)
    addresses = models.JSONField(default=list, blank=True)
    created_at = models.DateTimeField(default=timezone.now)
    # Only a push is kept once it is confirmed, until the provider sends it again.
    confirmed_at = models.DateTimeField(null=True, blank=True)

    objects = LinkRequestQuerySet.as_manager()

    def __str__(self) -> str:
        return self.id

    @classmethod
    def of(
        cls, org: Organisation | None, user: User, name: str, issuer: str, subject: str, addresses: list[str]
    ) -> Self:
        """Unsaved. The ID comes from the details, so a repeat finds it, and an admin confirms just those."""
        details = (user.pk, issuer, subject, addresses, *([org.pk] if org else []))
        return cls(
            id=f"link-{credentials.digest(repr(details))[:12]}",
            org=org,
            source=cls.Source.SIGN_IN if issuer else cls.Source.SCIM,
            user=user,
            name=name,
            issuer=issuer,
            subject=subject,
            addresses=addresses,
        )

    @property
    def is_from_scim(self) -> bool:
        return self.source == self.Source.SCIM


class ClaimsSeen(models.Model):
    """What a subject's last sign-in or access token brought and what came of it, for admins to read."""

    # A hash of the provider, the source and the subject.
    id = models.CharField(primary_key=True, max_length=64, editable=False)
    # The organisation whose provider it was, or null for the gateway's own.
    org = models.ForeignKey(Organisation, models.CASCADE, null=True, blank=True, related_name="+")
    source = models.CharField(max_length=8, choices={"sso": "Sign-in", "jwt": "Access token"})
    issuer = models.CharField(max_length=512)
    subject = models.CharField(max_length=255)
    # The name that the claims brought, and the person if the subject is linked to one.
    name = models.CharField(max_length=128)
    user = models.ForeignKey(User, models.CASCADE, null=True, blank=True, related_name="claims_seen")
    # Each claim's values. One that the gateway does not read is listed with null.
    claims = models.JSONField(default=dict)
    # The `claim`, `value`, `role`, `org` and `team` of each block that gave a role.
    roles = models.JSONField(default=list)
    refusal = models.TextField(blank=True)
    at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return self.id


class FormerName(models.Model):
    """A name, folded, that a person had until SCIM renamed them. Older tokens may still carry it."""

    name = models.CharField(primary_key=True, max_length=128)
    given_up_at = models.DateTimeField()

    def __str__(self) -> str:
        return self.name
