"""Links a provider's subject to a person: by proof at first, and by the stored `Identity` from then on."""

from django.db.models import Q

from accounts import audit, provider_blocks, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.identity import proof, reach, reused_names
from accounts.identity.models import Identity, LinkRequest, Session
from accounts.identity.refusals import NeedsConfirmation, SignInRefused
from accounts.identity.subjects import ProviderSubject
from accounts.models import Organisation, User
from accounts.services import addresses, people, provider_groups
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
        if identity and not reach.controls(subject.org, identity.user):
            _check_may_take_over(identity.user, subject)
        if identity and reused_names.was_recreated(identity, subject.org, subject.name):
            _remove(actor, identity)
            identity = None
        if identity is None:
            user = _known_person(subject, link_holder) or _new_person(actor, subject)
            identity = _add(actor, user, subject.issuer, subject.id, subject.address)
        _refuse_if_disabled(identity.user)
        reach.take_over(actor, subject.org, identity.user)
        note_address(actor, subject)
    return identity.user


def note_address(actor: Actor, subject: ProviderSubject) -> None:
    """It reads first, so that a sign-in which brings nothing new waits for no writer."""
    if not (subject.address or subject.name_is_assigned) or not (identity := identity_of(subject)):
        return
    user = identity.user
    if subject.address and identity.address != subject.address:
        Identity.objects.filter(pk=identity.pk).update(address=subject.address)
    if user.name_is_unproven and subject.proves(user.name):
        # Proof from one of its subjects says nothing of another, which may be the one that chose the name.
        others = user.identities.exclude(issuer=subject.issuer)
        if all(other.address and other.address == subject.address for other in others):
            people.confirm_name(actor, user)
    if subject.address:
        addresses.prove(actor, user, subject.address, subject.org)


def link(
    actor: Actor, user: User, issuer: str, subject: str, address: str = "", org: Organisation | None = None
) -> Identity:
    """An admin's word that the subject is this person. `org` is needed only if several use the issuer."""
    with locked_as(actor, user) as actor:
        rights.require(rights.may_manage_users(actor), "link users")
        people.check_not_erased(user)
        if not org and len(orgs := provider_blocks.orgs_by_issuer().get(issuer, set())) == 1:
            org = provider_blocks.org_named(*orgs)
        hand_over(actor, org, user)
        at_issuer = Identity.objects.filter(issuer=issuer)
        if identity := at_issuer.filter(subject=subject).first():
            if identity.user != user:
                raise conflict("subject", f"This subject is linked to {identity.user}. Unlink them first.")
            people.confirm_name(actor, user)
            user.link_requests.filter(issuer=issuer).delete()
            return identity
        if at_issuer.filter(user=user).exists():
            raise conflict("subject", f"{user} is linked to another subject there. Unlink them first.")
        return _add(actor, user, issuer, subject, address)


def hand_over(actor: Actor, org: Organisation | None, user: User) -> None:
    """On a gateway admin's word, lets the organisation's provider name the person. Call it under the lock."""
    if org is None:
        return
    if reach.has_role_over_others(org, user):
        role = "a role on the whole gateway or on another organisation"
        raise conflict("issuer", f"{user} has {role}, so {org} may not name them.")
    if (home := user.home_org) and home != org:
        is_pushed = User.objects.filter(pk=user.pk, provisioned__org=home).exists()
        if is_pushed or user.identities.filter(issuer__in=proof.issuers(home)).exists():
            remedy = "Its SCIM provider manages them." if is_pushed else "Unlink them first."
            raise conflict("issuer", f"The provider of {home} names {user}. {remedy}")
    reach.take_over(actor, org, user)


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
    name = reach.free_name(subject.org, subject.name, subject.digest)
    is_unproven = name == subject.name and "@" in fold(name) and not subject.proves(name)
    return people.create_user(actor, name, name_is_unproven=is_unproven)


def _check_may_take_over(user: User, subject: ProviderSubject) -> None:
    """For a subject that was linked through another block with the same issuer, or before this one moved."""
    if user.home_org_id or (subject.org and reach.has_role_over_others(subject.org, user)):
        raise SignInRefused(f"This account does not sign in through {subject.org}. Choose another way in.")
    if not reach.may_take_over(subject.org, user):
        _refuse_if_disabled(user)
        raise _needs_confirmation(user, subject, f"Your account is not known to belong to {subject.org}.")


def _known_person(subject: ProviderSubject, link_holder: User | None) -> User | None:
    """The person whom a new subject proves to be, or None for a newcomer whose name is free."""
    # An older token could take over the name's next user, or create a duplicate unknown to SCIM.
    for name in filter(None, (subject.name, subject.address)):
        if reused_names.was_given_up_since(reach.usual_name(subject.org, name), subject.issued_at):
            raise SignInRefused(f"The name {name} was given up after this token was issued. Try again.")
    likeliest = proof.likeliest_person(subject)
    by_address = reach.namesake(subject.org, subject.address) if subject.address else None
    for user in filter(None, (likeliest, by_address)):
        if user.identities.filter(issuer=subject.issuer).exists():
            continue
        if user == link_holder:
            return user
        if proof.may_open(user, subject):
            if reach.may_take_over(subject.org, user):
                return user
            _refuse_if_disabled(user)
            cause = f"The account {user} was not made through {subject.org}, and is not its alone."
            raise _needs_confirmation(user, subject, cause)
    if likeliest is None:
        return None
    if likeliest.identities.filter(issuer=subject.issuer).exists():
        raise SignInRefused(
            f"The name {likeliest} belongs to another account at the identity provider. "
            "If that account was yours, a gateway admin can unlink it."
        )
    _refuse_if_disabled(likeliest)
    cause = f"There is an account called {likeliest} here, and a name alone does not open it."
    raise _needs_confirmation(likeliest, subject, cause)


def _needs_confirmation(user: User, subject: ProviderSubject, cause: str) -> NeedsConfirmation:
    addresses = [subject.address] if subject.address else []
    request = LinkRequest.of(subject.org, user, subject.name, subject.issuer, subject.id, addresses)
    return NeedsConfirmation(
        f"{cause} If it is yours, give a gateway admin the code {request.pk}. "
        "Sign in again once they have confirmed it, under People, Link requests.",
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
