"""Stores sessions, one-time sign-in links and used OAuth states. Only a hash of each secret is kept."""

import base64
from dataclasses import replace
from datetime import timedelta
from typing import Any

from cryptography.fernet import Fernet
from django.utils import timezone
from django.utils.crypto import salted_hmac

from accounts import audit, credentials, held_roles, provider_blocks, rights
from accounts.actor import Actor
from accounts.identity import reach, sso_roles
from accounts.identity.models import LoginLink, Session, SpentState
from accounts.models import Organisation, User
from accounts.services.base import check_active, locked_as, locked_transaction
from accounts.services.tokens import other_holders, working_token
from llmflow.core import config
from llmflow.core.config.secrets import read_secret

# A session's lifetime if the configuration has no `sso` block.
DEFAULT_SESSION_SECONDS = 8 * 3600
LOGIN_LINK_LIFETIME = timedelta(minutes=10)
# The most sessions that one person may have. A further sign-in ends their oldest.
MAX_SESSIONS = 50


def session_seconds(org: Organisation | None = None) -> int:
    sso = provider_blocks.blocks_of(org).sso
    return int(sso.session_ttl) if sso else DEFAULT_SESSION_SECONDS


def start_session(
    method: str,
    user: User | None,
    request_id: str,
    *,
    org: Organisation | None = None,
    id_token: str = "",
    secret: str = "",
    **fields: Any,
) -> str:
    """Returns the new session's secret. Authenticate the person before calling it."""
    secret = secret or credentials.new_secret("")
    with locked_transaction():
        _delete_expired()
        surplus = Session.objects.filter(user=user).order_by("-created_at")[MAX_SESSIONS - 1 :]
        Session.objects.filter(pk__in=list(surplus.values_list("pk", flat=True))).delete()
        session = Session.objects.create(
            secret_hash=credentials.digest(secret),
            method=method,
            user=user,
            org=org,
            fingerprint=_fingerprint(method, user, org),
            sealed_id_token=_cipher(secret).encrypt(id_token.encode()).decode() if id_token else "",
            expires_at=timezone.now() + timedelta(seconds=session_seconds(org)),
            **fields,
        )
        after = {"method": method, "token": session.token, "claims": session.claims}
        _record(session, "signed_in", request_id, {name: value for name, value in after.items() if value})
    return secret


def find_session(secret: str) -> Session | None:
    return valid_session(credentials.digest(secret)) if secret else None


def valid_session(secret_hash: str) -> Session | None:
    live = Session.objects.filter(expires_at__gt=timezone.now())
    session = live.select_related("user", "link_made_by", "org", "token").filter(pk=secret_hash).first()
    if session is None or not _is_still_valid(session.method, session.user, session.fingerprint, session.org):
        return None
    if session.user and not reach.controls(session.org, session.user):
        return None
    if session.token_id and not working_token(pk=session.token_id):
        return None
    return session if held_roles.maker_may_act_as_holder(session.link_made_by, session.user) else None


def end_session(session: Session, request_id: str) -> None:
    with locked_transaction():
        if Session.objects.filter(pk=session.pk).delete()[0]:
            _record(session, "signed_out", request_id)


def actor_of(session: Session, surface: str, request_id: str) -> Actor:
    def read_again() -> Actor | None:
        current = valid_session(session.pk)
        return actor_of(current, surface, request_id) if current else None

    actor = _actor_with_roles(session, surface, request_id)
    return replace(actor, read_again=read_again, shared_with=_other_holders(session))


def _other_holders(session: Session) -> frozenset[int]:
    if session.token:
        return other_holders(session.token)
    maker = session.link_made_by_id
    return frozenset([maker] if maker and maker != session.user_id else [])


def _actor_with_roles(session: Session, surface: str, request_id: str) -> Actor:
    if session.user is None:
        name = "master key" if session.method == Session.Method.MASTER_KEY else "operator"
        return Actor.operator(name, surface, request_id)
    actor = Actor.for_user(session.user, surface, request_id)
    if session.claims:
        return replace(
            actor, roles=actor.roles | sso_roles.roles_for(session.org, session.user, session.claims)
        )
    return actor


def id_token_of(session: Session, secret: str) -> str:
    return _cipher(secret).decrypt(session.sealed_id_token).decode() if session.sealed_id_token else ""


def create_login_link(actor: Actor, user: User | None = None) -> str:
    """Returns the link's secret."""
    secret = credentials.new_secret("")
    with locked_as(actor, user) as actor:
        rights.require(rights.may_manage_users(actor), "create login links")
        check_active(user)
        _delete_expired()
        link = LoginLink.objects.create(
            secret_hash=credentials.digest(secret),
            user=user,
            made_by=actor.user,
            fingerprint=_fingerprint(Session.Method.LINK, user),
            expires_at=timezone.now() + LOGIN_LINK_LIFETIME,
        )
        action = "user.link_created" if user else "operator.link_created"
        audit.record(actor, action, user or "operator", after={"expires_at": link.expires_at})
    return secret


def has_login_link(secret: str) -> bool:
    return LoginLink.objects.filter(pk=credentials.digest(secret)).exists()


def use_login_link(secret: str) -> LoginLink | None:
    live = LoginLink.objects.filter(pk=credentials.digest(secret), expires_at__gt=timezone.now())
    link = live.select_related("user", "made_by").first()
    # If two requests use the link at once, only one of them deletes the row.
    if link and live.delete()[0] and _is_still_valid(Session.Method.LINK, link.user, link.fingerprint):
        return link if held_roles.maker_may_act_as_holder(link.made_by, link.user) else None
    return None


def is_state_used(state: str) -> bool:
    return SpentState.objects.filter(pk=credentials.digest(state)).exists()


def use_state(state: str, lifetime: timedelta) -> bool:
    """Marks an OAuth `state` as used, and returns whether this was its first use."""
    SpentState.objects.filter(expires_at__lte=timezone.now()).delete()
    expiry = {"expires_at": timezone.now() + lifetime}
    return SpentState.objects.get_or_create(pk=credentials.digest(state), defaults=expiry)[1]


def _delete_expired() -> None:
    """Called whenever a session or a link is added, so that these tables need no periodic job."""
    for model in (Session, LoginLink):
        model.objects.filter(expires_at__lte=timezone.now()).delete()


def _fingerprint(method: str, user: User | None, org: Organisation | None = None) -> str:
    """What must stay the same for a session to be valid. Disabling a person changes their password field."""
    active = config.current()
    if user is None:
        basis = read_secret(active.master_key_file, active) if active.master_key_file else ""
    elif method == Session.Method.SSO and (sso := provider_blocks.blocks_of(org).sso):
        basis = f"{user.password} {sso.issuer}"
    elif method == Session.Method.LINK and user.is_unproven_guest:
        # Anyone may have been handed the link, so the session ends when the account's owner proves it theirs.
        basis = f"{user.password} unproven"
    else:
        basis = user.password
    return salted_hmac("llmflow.session", basis, algorithm="sha256").hexdigest()


def _is_still_valid(
    method: str, user: User | None, fingerprint: str, org: Organisation | None = None
) -> bool:
    return not (user and user.disabled) and credentials.matches(fingerprint, _fingerprint(method, user, org))


def _cipher(secret: str) -> Fernet:
    key = salted_hmac("llmflow.id_token", "", secret, algorithm="sha256").digest()
    return Fernet(base64.urlsafe_b64encode(key))


def _record(session: Session, event: str, request_id: str, after: dict[str, Any] | None = None) -> None:
    actor = actor_of(session, "console", request_id)
    audit.record(
        actor,
        f"{'user' if session.user else 'operator'}.{event}",
        actor.name,
        within=session.org,
        after=after,
    )
