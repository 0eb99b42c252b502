from collections.abc import Iterable

from django.core.exceptions import ValidationError
from django.db.models import Q
from django.utils import timezone

from accounts import audit, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Erasure, Organisation, Team, User
from accounts.services import cascade
from accounts.services.base import BATCH_SIZE, conflict, locked_as
from llmflow.core.spelling import are_alike, fold


def create_user(actor: Actor, name: str, *, name_is_unproven: bool = False) -> User:
    """Given the name of a disabled person, it restores them, without roles, tokens or keys."""
    with locked_as(actor) as actor:
        rights.require(rights.may_create_users(actor), "create users")
        user = User(name=name, created_by=actor.user, name_is_unproven=name_is_unproven)
        user.clean_fields()
        if known := User.objects.named(name).first():
            if not (known.disabled_at and rights.may_manage_users(actor) and are_alike(known.name, name)):
                raise _taken(name, known)
            cascade.restore(user := known)
        user.save()
        if known:
            _record_for_their_admins(actor, "user.restored", user)
        else:
            audit.record(actor, "user.created", user, after={"name": user.name})
        announce(Change("user", str(user.pk)))
    return user


def create_users(actor: Actor, names: list[str]) -> list[User]:
    """Call it under the lock, with names that nobody has."""
    rights.require(rights.may_create_users(actor), "create users")
    users = [User(name=name, created_by=actor.user) for name in names]
    for user in users:
        user.clean_fields(exclude={"created_by"})
    User.objects.bulk_create(users)
    audit.record_all(actor, [audit.Event("user.created", user, after={"name": user.name}) for user in users])
    return users


def rename_user(actor: Actor, user: User, name: str) -> None:
    """The person keeps their roles, tokens, keys and history."""
    with locked_as(actor, user) as actor:
        rights.require(rights.may_manage_users(actor), "rename users")
        check_not_erased(user)
        User(name=name).clean_fields()
        if known := User.objects.named(name).exclude(pk=user.pk).first():
            raise _taken(name, known)
        if name != user.name:
            # Tidying the spelling of an address says nothing of whose it is.
            user.name_is_unproven &= fold(name) == fold(user.name)
            before, user.name = {"name": user.name}, name
            user.save(update_fields=["name", "folded_name", "name_is_unproven"])
            audit.record(actor, "user.renamed", user, before=before, after={"name": name})
            announce(Change("user", str(user.pk)))


def confirm_name(actor: Actor, user: User) -> None:
    """The word of a gateway admin or the identity provider that this person's name is their own address."""
    with locked_as(actor, user) as actor:
        rights.require(rights.may_manage_users(actor), "confirm names")
        if user.name_is_unproven:
            user.name_is_unproven = False
            user.save(update_fields=["name_is_unproven"])
            audit.record(actor, "user.name_confirmed", user, after={"name": user.name})


def check_names_are_proven(field: str, users: Iterable[User]) -> None:
    """Whoever types an address means the owner of that mailbox, and someone else may have the name."""
    if unproven := next((user for user in users if user.name_is_unproven), None):
        raise conflict(
            field,
            f"Someone signed in under the name {unproven}, but the identity provider has not verified that "
            "address. A gateway admin can confirm the name on their page, or rename them.",
        )


def check_is_meant(field: str, user: User, typed: str) -> None:
    """Before giving something to whoever a typed name found. A look-alike may have been chosen to get it."""
    if not are_alike(user.name, typed):
        raise conflict(field, f"{typed} is spelt {user} here. If that is who you mean, use that spelling.")


def check_not_erased(user: User) -> None:
    """Before giving an account a name or an identity, which would tie its usage to someone again."""
    if Erasure.objects.filter(user=user).exists():
        raise conflict("user", "This person was erased, and their account cannot be used again.")


def revoke_credentials(actor: Actor, user: User) -> None:
    """For an account that goes to someone else: nothing that its last holder has may open it."""
    with locked_as(actor, user) as actor:
        rights.require(rights.may_manage_users(actor), "revoke someone's credentials")
        _end_access(actor, user, "user.credentials_revoked")
        cascade.revoke_keys(actor, user.keys.exclude(secret_hash=None))


def disable_user(actor: Actor, user: User) -> None:
    """For admins; no identity provider can undo it. Keys that are only `known_to` the person stay."""
    with locked_as(actor, user) as actor:
        rights.require(rights.may_manage_users(actor), "disable users")
        if not user.disabled_at:
            user.disabled_at = timezone.now()
            _end_access(actor, user, "user.disabled")
            user.provider_groups.all().delete()
            cascade.empty(actor, user)


def deactivate_user(actor: Actor, user: User) -> None:
    """For the identity provider. The person's keys and roles are only suspended, since it may be undone."""
    with locked_as(actor, user) as actor:
        rights.require(rights.may_manage_users(actor), "deactivate users")
        if not user.deactivated_at:
            user.deactivated_at = timezone.now()
            _end_access(actor, user, "user.deactivated")


def reactivate_user(actor: Actor, user: User) -> None:
    """Undoes `deactivate_user`. Someone whom an admin disabled stays disabled."""
    with locked_as(actor, user) as actor:
        rights.require(rights.may_manage_users(actor), "reactivate users")
        if user.deactivated_at:
            user.deactivated_at = None
            user.save(update_fields=["deactivated_at"])
            _record_for_their_admins(actor, "user.reactivated", user)
            announce(Change("user", str(user.pk)))


def _taken(name: str, holder: User) -> ValidationError:
    spelling = "" if are_alike(name, holder.name) else f", spelt {holder}"
    return conflict("name", f"Someone has this name already{spelling}.")


def _record_for_their_admins(actor: Actor, action: str, user: User) -> None:
    """An entry can be read only where it is filed, so each team and organisation of theirs gets one."""
    theirs = Q(pk__in=user.bindings.values("team")) | Q(pk__in=user.keys.live().values("team"))
    teams = list(Team.objects.filter(theirs).select_related("org").order_by("name")[:BATCH_SIZE])
    orgs = Organisation.objects.filter(Q(pk__in=user.bindings.values("org")) | Q(pk=user.home_org_id))
    places: list[Team | Organisation | None] = [*teams, *orgs.exclude(teams__in=teams).order_by("name")]
    audit.record_all(actor, [audit.Event(action, user, place) for place in places or [None]])


def _end_access(actor: Actor, user: User, action: str) -> None:
    # Sessions are fingerprinted with the password field, so a new unusable value ends them for good.
    user.set_unusable_password()
    user.save()
    _record_for_their_admins(actor, action, user)
    cascade.revoke_tokens(actor, user.tokens.all() | user.tokens_made.all())
    announce(Change("user", str(user.pk)))
