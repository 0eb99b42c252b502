"""Ends the keys, tokens and roles of an account that is being disabled. Check the right before calling.

Each is revoked or deleted, not merely hidden, so that restoring the account brings none of them back.
"""

from django.db.models import QuerySet
from django.utils import timezone

from accounts import audit
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import AdminToken, Key, RoleBinding


def revoke_keys(actor: Actor, keys: QuerySet[Key]) -> None:
    """Skips synthetic keys: they cannot be reissued, and do not work while their account is disabled."""
    for key in keys.filter(revoked_at=None).exclude(secret_hash=None).select_related("team__org"):
        revoke(actor, key)


def revoke(actor: Actor, key: Key) -> None:
    key.revoked_at = timezone.now()
    key.save(update_fields=["revoked_at"])
    audit.record(actor, "key.revoked", key, within=key.team, before={"name": key.name})


def revoke_tokens(actor: Actor, tokens: QuerySet[AdminToken]) -> None:
    for token in tokens.filter(revoked_at=None).select_related("user"):
        token.revoked_at = timezone.now()
        token.save(update_fields=["revoked_at"])
        audit.record(actor, "token.revoked", token, before={"name": token.name, "user": token.user})


def remove_roles(actor: Actor, bindings: QuerySet[RoleBinding]) -> None:
    for binding in bindings.select_related("user", "org", "team__org"):
        before = {"role": binding.role, "source": binding.source}
        audit.record(actor, "user.role_removed", binding.user, within=binding.scope, before=before)
        binding.delete()
        announce(Change("user", str(binding.user_id)))
