"""Links a provider's subject to a person: by name at first, and by the stored `Identity` from then on."""

import time
from typing import NamedTuple, TypeGuard

from django.core.exceptions import ValidationError

from accounts import audit, credentials, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.identity import reused_names
from accounts.identity.claims import TokenClaims, lookup
from accounts.identity.models import Identity, Session
from accounts.identity.refusals import SignInRefused
from accounts.models import User
from accounts.services import people
from accounts.services.base import conflict, locked_transaction

MAX_SUBJECT_LENGTH = 255
# The age assumed for an access token that has no `iat`.
ASSUMED_AGE_SECONDS = 24 * 3600


class ProviderSubject(NamedTuple):
    issuer: str
    id: str
    # The name of the person to link or create, if the subject has no identity yet.
    name: str
    # The token's `iat`.
    issued_at: float

    @property
    def digest(self) -> str:
        return credentials.digest(f"{self.issuer}\n{self.id}")[:32]


def subject_of(claims: TokenClaims, subject_claim: str, username_claim: str) -> ProviderSubject:
    """The name is the first valid one of the user name, a verified email address and the subject's ID."""
    found = lookup(claims, subject_claim)
    if not (isinstance(found, str) and found.isprintable() and 0 < len(found) <= MAX_SUBJECT_LENGTH):
        raise SignInRefused(f'The identity provider sent no usable "{subject_claim}" claim.')
    subject = ProviderSubject(claims["iss"], found, "", claims.get("iat", time.time() - ASSUMED_AGE_SECONDS))
    email = claims.get("email") if claims.get("email_verified") in (True, "true") else None
    is_unproven = username_claim == "email" and claims.get("email_verified") in (False, "false")
    names = filter(_can_be_name, (None if is_unproven else lookup(claims, username_claim), email, found))
    return subject._replace(name=next(names, f"person-{subject.digest[:16]}"))


def identity_of(subject: ProviderSubject) -> Identity | None:
    return Identity.objects.select_related("user").filter(issuer=subject.issuer, subject=subject.id).first()


def person_for(actor: Actor, subject: ProviderSubject) -> User:
    """The subject's person, linked or created if need be. To undo that, raise in an outer transaction."""
    with locked_transaction():
        identity = identity_of(subject)
        if identity and reused_names.was_recreated(identity, subject.name):
            _remove(actor, identity)
            identity = None
        user = identity.user if identity else _link_by_name(actor, subject)
        if user.disabled:
            by = "an administrator" if user.disabled_at else "the identity provider"
            raise SignInRefused(f"The account {user} has been disabled by {by}.")
    return user


def link(actor: Actor, user: User, issuer: str, subject: str) -> Identity:
    """Links a person before their first sign-in, so that nobody else can take the account by its name."""
    rights.require(rights.may_manage_users(actor), "link users")
    with locked_transaction(user):
        at_issuer = Identity.objects.filter(issuer=issuer)
        if identity := at_issuer.filter(subject=subject).first():
            if identity.user != user:
                raise conflict("subject", f"This subject is linked to {identity.user}. Unlink them first.")
            return identity
        if at_issuer.filter(user=user).exists():
            raise conflict("subject", f"{user} is linked to another subject there. Unlink them first.")
        return _add(actor, user, issuer, subject)


def unlink(actor: Actor, user: User) -> None:
    """Lets the next subject with this person's name be linked to them, as after a provider is rebuilt."""
    rights.require(rights.may_manage_users(actor), "unlink users")
    with locked_transaction():
        for identity in user.identities.all():
            _remove(actor, identity)
        user.sessions.filter(method=Session.Method.SSO).delete()
        announce(Change("user", str(user.pk)))


def _link_by_name(actor: Actor, subject: ProviderSubject) -> User:
    # An older token could take over the name's next user, or create a duplicate unknown to SCIM.
    if reused_names.was_given_up_since(subject.name, subject.issued_at):
        raise SignInRefused(f"The name {subject.name} was given up after this token was issued. Try again.")
    user = User.objects.named(subject.name).first() or people.create_user(actor, subject.name)
    if user.identities.filter(issuer=subject.issuer).exists():
        raise SignInRefused(
            f"The name {user} belongs to another account at the identity provider. "
            "If that account was yours, a gateway admin can unlink it."
        )
    _add(actor, user, subject.issuer, subject.id)
    return user


def _add(actor: Actor, user: User, issuer: str, subject: str) -> Identity:
    audit.record(actor, "user.linked", user, after={"issuer": issuer, "subject": subject})
    return Identity.objects.create(issuer=issuer, subject=subject, user=user)


def _remove(actor: Actor, identity: Identity) -> None:
    before = {"issuer": identity.issuer, "subject": identity.subject}
    audit.record(actor, "user.unlinked", identity.user, before=before)
    identity.delete()


def _can_be_name(name: object) -> TypeGuard[str]:
    if not isinstance(name, str):
        return False
    try:
        User(name=name).clean_fields()
    except ValidationError:
        return False
    return True
