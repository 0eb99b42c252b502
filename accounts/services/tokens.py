"""Creates, revokes and recognises admin tokens, and recognises the master key."""

import contextlib
from dataclasses import replace
from datetime import datetime, timedelta

from django.core.exceptions import ValidationError
from django.db import OperationalError
from django.utils import timezone

from accounts import audit, auth_failures, credentials, held_roles, rights
from accounts.actor import Actor
from accounts.models import AdminToken, User
from accounts.services import cascade
from accounts.services.base import check_active, check_expiry, locked_as
from llmflow.core import config
from llmflow.core.addresses import IPAddress
from llmflow.core.config.secret_checks import MIN_KEY_BYTES
from llmflow.core.config.secrets import read_secret

MAX_LIVE_TOKENS = 100
# `last_used_at` is updated this often at most, so that reading through the API seldom writes.
USE_PRECISION = timedelta(minutes=1)


def create_token(
    actor: Actor, user: User, *, name: str = "", expires_at: datetime | None = None
) -> tuple[AdminToken, str]:
    """Returns the token and its secret, which is kept nowhere."""
    with locked_as(actor, user) as actor:
        rights.require(rights.may_manage_tokens(actor, user), "create tokens for someone else")
        check_expiry(expires_at)
        check_active(user)
        if user.is_unproven_guest:
            # A lead may hold the account, and the token would outlast the arrival of the address's owner.
            raise ValidationError(f"Nothing has proven that {user} is theirs, so they cannot have a token.")
        if user.tokens.live().count() >= MAX_LIVE_TOKENS:
            raise ValidationError(f"{user} has {MAX_LIVE_TOKENS} tokens already. Revoke one first.")
        secret = credentials.new_secret(credentials.TOKEN_PREFIX)
        token = AdminToken(user=user, created_by=actor.user, name=name, expires_at=expires_at)
        token.secret_hash, token.shared_with = credentials.digest(secret), sorted(actor.shared_with)
        token.full_clean()
        token.save(force_insert=True)
        after = {"name": name, "user": user, "expires_at": expires_at}
        audit.record(actor, "token.created", token, after=after)
    return token, secret


def revoke_token(actor: Actor, token: AdminToken) -> None:
    with locked_as(actor) as actor:
        rights.require(rights.may_manage_tokens(actor, token.user), "revoke someone else's tokens")
        cascade.revoke_tokens(actor, AdminToken.objects.filter(pk=token.pk))


def find_token(secret: str) -> AdminToken | None:
    """The token with this secret, if it works. Updates its `last_used_at`."""
    if not secret.startswith(credentials.TOKEN_PREFIX):
        return None
    if not (token := working_token(secret_hash=credentials.digest(secret))):
        return None
    now = timezone.now()
    if not token.last_used_at or now - token.last_used_at >= USE_PRECISION:
        # Reading must go on while nothing can be written, as on a full disk.
        with contextlib.suppress(OperationalError):
            AdminToken.objects.filter(pk=token.pk).update(last_used_at=now)
    return token


def working_token(**lookup: str) -> AdminToken | None:
    token = AdminToken.objects.live().select_related("user", "created_by").filter(**lookup).first()
    return token if token and not token.user.disabled and not is_suspended(token) else None


def is_suspended(token: AdminToken) -> bool:
    return not held_roles.maker_may_act_as_holder(token.created_by, token.user)


def actor_of(token: AdminToken, request_id: str) -> Actor:
    def read_again() -> Actor | None:
        current = working_token(pk=token.pk)
        return actor_of(current, request_id) if current else None

    actor = Actor.for_user(token.user, "api", request_id)
    return replace(actor, read_again=read_again, shared_with=other_holders(token))


def other_holders(token: AdminToken) -> frozenset[int]:
    return frozenset(filter(None, [token.created_by_id, *token.shared_with])) - {token.user_id}


def may_be_tried(secret: str, address: IPAddress | None) -> bool:
    """An operator may choose a secret short enough to guess, so a network gets few tries with short ones."""
    return len(secret) >= MIN_KEY_BYTES or not auth_failures.limit.retry_after(address)


def is_master_key(secret: str) -> bool:
    active = config.current()
    file = active.master_key_file
    return file is not None and credentials.matches(secret, read_secret(file, active))
