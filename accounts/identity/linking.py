"""Links a provider's subject to a person: by proof at first, and by the stored `Identity` from then on."""

from django.db.models import Q

from accounts import audit, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.identity import proof, reused_names
from accounts.identity.models import Identity, LinkRequest, Session
from accounts.identity.refusals import NeedsConfirmation, SignInRefused
from accounts.identity.subjects import ProviderSubject
from accounts.models import User
from accounts.services import people, provider_groups
from accounts.services.base import conflict, locked_as, locked_transaction
from llmflow.core.spelling import fold


def identity_of(subject: ProviderSubject) -> Identity | None:
    return Identity.objects.select_related("user").filter(issuer=subject.issuer, subject=subject.id).first()


def person_for(actor: Actor, subject: ProviderSubject, link_holder: User | None = None) -> User:
    """The subject's person, linked or created if need be. To undo that, raise in an outer transaction.

    `link_holder` is the person whose sign-in link this browser has used.
    """
    with locked_transaction():
        identity = identity_of(subject)
        if identity and reused_names.was_recreated(identity, subject.name):
            _remove(actor, identity)
            identity = None
        if identity is None:
            user = _known_person(subject, link_holder) or _new_person(actor, subject)
            identity = _add(actor, user, subject.issuer, subject.id, subject.address)
        _refuse_if_disabled(identity.user)
        note_address(actor, subject)
    return identity.user


def note_address(actor: Actor, subject: ProviderSubject) -> None:
    """It reads first, so that a sign-in which brings nothing new waits for no writer."""
    if not (subject.address or subject.name_is_assigned):
        return
    identity = Identity.objects.filter(issuer=subject.issuer, subject=subject.id)
    if subject.address and identity.exclude(address=subject.address).exists():
        identity.update(address=subject.address)
    unproven = User.objects.filter(name_is_unproven=True, identities__in=identity)
    if not ((user := unproven.first()) and subject.proves(user.name)):
        return
    # Proof from one of its subjects says nothing of another, which may be the one that chose the name.
    others = user.identities.exclude(issuer=subject.issuer)
    if all(other.address and other.address == subject.address for other in others):
        people.confirm_name(actor, user)


def link(actor: Actor, user: User, issuer: str, subject: str, address: str = "") -> Identity:
    """An admin's word that the subject is this person."""
    with locked_as(actor, user) as actor:
        rights.require(rights.may_manage_users(actor), "link users")
        at_issuer = Identity.objects.filter(issuer=issuer)
        if identity := at_issuer.filter(subject=subject).first():
            if identity.user != user:
                raise conflict("subject", f"This subject is linked to {identity.user}. Unlink them first.")
            people.confirm_name(actor, user)
            return identity
        if at_issuer.filter(user=user).exists():
            raise conflict("subject", f"{user} is linked to another subject there. Unlink them first.")
        return _add(actor, user, issuer, subject, address)


def unlink(actor: Actor, user: User) -> None:
    """Lets another subject be linked to this person, as after a provider is rebuilt."""
    with locked_as(actor, user) as actor:
        rights.require(rights.may_manage_users(actor), "unlink users")
        if user.name_is_unproven:
            # The address's real owner may come next, and be given roles that these would carry.
            people.revoke_credentials(actor, user)
        for identity in user.identities.all():
            _remove(actor, identity)
        user.sessions.filter(method=Session.Method.SSO).delete()
        provider_groups.forget(actor, user)
        announce(Change("user", str(user.pk)))


def _new_person(actor: Actor, subject: ProviderSubject) -> User:
    is_unproven = "@" in fold(subject.name) and not subject.proves(subject.name)
    return people.create_user(actor, subject.name, name_is_unproven=is_unproven)


def _known_person(subject: ProviderSubject, link_holder: User | None) -> User | None:
    """The person whom a new subject proves to be, or None for a newcomer whose name is free."""
    # An older token could take over the name's next user, or create a duplicate unknown to SCIM.
    for name in filter(None, (subject.name, subject.address)):
        if reused_names.was_given_up_since(name, subject.issued_at):
            raise SignInRefused(f"The name {name} was given up after this token was issued. Try again.")
    likeliest = proof.likeliest_person(subject)
    for user in filter(None, (likeliest, User.objects.named(subject.address).first())):
        is_linked = user.identities.filter(issuer=subject.issuer).exists()
        if not is_linked and (user == link_holder or proof.may_open(user, subject)):
            return user
    if likeliest is None:
        return None
    if likeliest.identities.filter(issuer=subject.issuer).exists():
        raise SignInRefused(
            f"The name {likeliest} belongs to another account at the identity provider. "
            "If that account was yours, a gateway admin can unlink it."
        )
    _refuse_if_disabled(likeliest)
    addresses = [subject.address] if subject.address else []
    request = LinkRequest.of(likeliest, subject.name, subject.issuer, subject.id, addresses)
    raise NeedsConfirmation(
        f"There is an account called {likeliest} here, and a name alone does not open it. If it is yours, "
        f"give a gateway admin the code {request.pk}. Sign in again once they have confirmed it, "
        "under People, Link requests.",
        request,
    )


def _refuse_if_disabled(user: User) -> None:
    if user.disabled:
        by = "an administrator" if user.disabled_at else "the identity provider"
        raise SignInRefused(f"The account {user} has been disabled by {by}.")


def _add(actor: Actor, user: User, issuer: str, subject: str, address: str) -> Identity:
    audit.record(actor, "user.linked", user, after={"issuer": issuer, "subject": subject})
    LinkRequest.objects.filter(Q(user=user) | Q(subject=subject), issuer=issuer).delete()
    return Identity.objects.create(issuer=issuer, subject=subject, user=user, address=address)


def _remove(actor: Actor, identity: Identity) -> None:
    before = {"issuer": identity.issuer, "subject": identity.subject}
    audit.record(actor, "user.unlinked", identity.user, before=before)
    identity.delete()
