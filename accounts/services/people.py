from django.db.models import Q
from django.utils import timezone

from accounts import audit, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import User
from accounts.rights import require
from accounts.services import cascade
from accounts.services.base import conflict, locked_transaction


def create_user(actor: Actor, name: str) -> User:
    """The name of someone whom an admin disabled brings them back, without roles, tokens or keys."""
    require(rights.may_create_users(actor), "create users")
    user = User(name=name, created_by=actor.user)
    user.clean_fields()
    with locked_transaction():
        if known := User.objects.named(name).first():
            if not (known.disabled_at and rights.may_manage_users(actor)):
                raise conflict("name", "Someone has this name already.")
            user, user.disabled_at = known, None
        user.save()
        audit.record(actor, "user.created", user, after={"name": user.name})
        announce(Change("user", str(user.pk)))
    return user


def rename_user(actor: Actor, user: User, name: str) -> None:
    """They keep their roles, tokens, keys and history."""
    require(rights.may_manage_users(actor), "rename users")
    User(name=name).clean_fields()
    with locked_transaction(user):
        if User.objects.named(name).filter(~Q(pk=user.pk)).exists():
            raise conflict("name", "Someone has this name already.")
        if name != user.name:
            before, user.name = {"name": user.name}, name
            user.save(update_fields=["name"])
            audit.record(actor, "user.renamed", user, before=before, after={"name": name})
            announce(Change("user", str(user.pk)))


def disable_user(actor: Actor, user: User) -> None:
    """An admin's decision, which no identity provider can undo. Keys that they made for a team stay."""
    require(rights.may_manage_users(actor), "disable users")
    with locked_transaction(user):
        if not user.disabled_at:
            user.disabled_at = timezone.now()
            _shut_out(actor, user, "user.disabled")
            cascade.revoke_keys(actor, user.keys.all())
            cascade.remove_roles(actor, user.bindings.all())


def deactivate_user(actor: Actor, user: User) -> None:
    """The identity provider's decision. Their keys and roles are only suspended, as it may be reversed."""
    require(rights.may_manage_users(actor), "deactivate users")
    with locked_transaction(user):
        if not user.deactivated_at:
            user.deactivated_at = timezone.now()
            _shut_out(actor, user, "user.deactivated")


def reactivate_user(actor: Actor, user: User) -> None:
    """Undoes `deactivate_user`. Someone whom an admin disabled stays disabled."""
    require(rights.may_manage_users(actor), "reactivate users")
    with locked_transaction(user):
        if user.deactivated_at:
            user.deactivated_at = None
            user.save(update_fields=["deactivated_at"])
            audit.record(actor, "user.reactivated", user)
            announce(Change("user", str(user.pk)))


def _shut_out(actor: Actor, user: User, action: str) -> None:
    # A session is tied to the password field, so a new unusable value ends their sessions for good.
    user.set_unusable_password()
    user.save()
    audit.record(actor, action, user)
    cascade.revoke_tokens(actor, user.tokens.all())
    announce(Change("user", str(user.pk)))
