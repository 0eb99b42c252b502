"""Which person a provider's subject is: found by name once, and by the link from then on."""

from typing import NamedTuple, TypeGuard

from django.core.exceptions import ValidationError

from accounts import audit, credentials, rights
from accounts.actor import Actor, require
from accounts.changes import Change, announce
from accounts.identity.claims import Claims, lookup
from accounts.identity.models import Identity, Session
from accounts.identity.refusals import SignInRefused
from accounts.models import User
from accounts.services import people
from accounts.services.base import exclusively

MAX_SUBJECT_LENGTH = 255


class Subject(NamedTuple):
    issuer: str
    id: str
    # What they are called here, if this is the first time.
    name: str

    @property
    def digest(self) -> str:
        return credentials.digest(f"{self.issuer}\n{self.id}")[:32]


def subject_of(claims: Claims, subject_claim: str, username_claim: str = "preferred_username") -> Subject:
    """The name is the first of the user name, a verified address and the subject that can be one."""
    found = lookup(claims, subject_claim)
    if not (isinstance(found, str) and found.isprintable() and 0 < len(found) <= MAX_SUBJECT_LENGTH):
        raise SignInRefused(f'The identity provider sent no usable "{subject_claim}" claim.')
    subject = Subject(claims["iss"], found, "")
    email = claims.get("email") if claims.get("email_verified") in (True, "true") else None
    names = filter(_can_be_name, (lookup(claims, username_claim), email, found))
    return subject._replace(name=next(names, f"person-{subject.digest[:16]}"))


def person_for(actor: Actor, subject: Subject) -> User:
    """Links them, and creates them if need be. To take that back, raise inside your own transaction."""
    with exclusively():
        user = User.objects.filter(identities__issuer=subject.issuer, identities__subject=subject.id).first()
        user = user or _link(actor, subject)
        if user.disabled:
            by = "an administrator" if user.disabled_at else "the identity provider"
            raise SignInRefused(f"The account {user} has been disabled by {by}.")
    return user


def unlink(actor: Actor, user: User) -> None:
    """Lets the next subject that brings their name be them, as after a provider has been rebuilt."""
    require(rights.may_manage_users(actor), "unlink users")
    with exclusively():
        for identity in user.identities.all():
            before = {"issuer": identity.issuer, "subject": identity.subject}
            audit.record(actor, "user.unlinked", user, before=before)
            identity.delete()
        user.sessions.filter(method=Session.Method.SSO).delete()
        announce(Change("user", str(user.pk)))


def _link(actor: Actor, subject: Subject) -> User:
    user = User.objects.named(subject.name).first() or people.create_user(actor, subject.name)
    if user.identities.filter(issuer=subject.issuer).exists():
        raise SignInRefused(
            f"The name {user} belongs to another account at the identity provider. "
            "If that account was yours, a gateway admin can unlink it."
        )
    Identity.objects.create(issuer=subject.issuer, subject=subject.id, user=user)
    audit.record(actor, "user.linked", user, after={"issuer": subject.issuer, "subject": subject.id})
    return user


def _can_be_name(name: object) -> TypeGuard[str]:
    if not isinstance(name, str):
        return False
    try:
        User(name=name).clean_fields()
    except ValidationError:
        return False
    return True
