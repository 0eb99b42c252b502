from django.db import models

from accounts.models import AdminToken, User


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


class FormerName(models.Model):
    """A name, in lower case, that a person had until SCIM renamed them. Older tokens may still carry it."""

    name = models.CharField(primary_key=True, max_length=128)
    given_up_at = models.DateTimeField()

    def __str__(self) -> str:
        return self.name
