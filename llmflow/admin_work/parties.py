"""Finds whose work a request is. This grants nothing: the view still authenticates it."""

import contextlib
import time

from asgiref.sync import ThreadSensitiveContext
from cachetools import TTLCache
from channels.db import database_sync_to_async
from django.db import Error
from django.http import parse_cookie

from accounts import credentials
from accounts.identity import origins, session_store
from accounts.services import tokens
from llmflow.admin_work.queue import Party, WorkQueue
from llmflow.core import config
from llmflow.core.addresses import IPAddress, client_address, proxy_headers
from llmflow.core.config.secrets import SecretError, read_secret
from proxy.http.request import Scope

OPERATOR, SCIM_PROVIDER = Party("operator"), Party("identity provider")

# By the digest of the secret.
known: TTLCache[str, Party] = TTLCache(10_000, 600, time.monotonic)


def address_of(scope: Scope) -> IPAddress | None:
    peer = (scope.get("client") or [""])[0]
    return client_address(peer, proxy_headers(scope["headers"]), config.current().trusted_proxies)


def strangers_at(address: IPAddress | None, purpose: str = "") -> Party:
    """One host may use every address of an IPv6 /64."""
    return Party(f"{address.packed[:8].hex() if address else ''} {purpose}", is_stranger=True)


async def party_of(scope: Scope, queue: WorkQueue) -> Party:
    """All of a person's tokens and sessions are one party. Looking up a new one is a stranger's work."""
    token = credentials.bearer_token(_header(scope, b"authorization"))
    cookie = origins.read_cookie(parse_cookie(_header(scope, b"cookie")), origins.SESSION_COOKIE)
    # The console reads the cookie alone, so a made-up token beside it must not hide whose work it is.
    if cookie and not scope["path"].startswith(("/admin/", "/scim/")):
        token = ""
    address = address_of(scope)
    if not token and not cookie:
        return strangers_at(address)
    if party := known.get(digest := credentials.digest(token or cookie)):
        return party
    with queue.open(strangers_at(address, "lookup")) as work:
        await work.wait_to_run()
        if not (party := known.get(digest)):
            async with ThreadSensitiveContext():
                party = await database_sync_to_async(_look_up)(token, cookie, address)
        if party:
            known[digest] = party
    return party or strangers_at(address)


def _header(scope: Scope, wanted: bytes) -> str:
    return b"; ".join(value for name, value in scope["headers"] if name == wanted).decode("latin-1")


def _look_up(token: str, cookie: str, address: IPAddress | None) -> Party | None:
    # The view meets the same fault, and reports it.
    with contextlib.suppress(Error, SecretError):
        if not token:
            session = session_store.find_session(cookie)
            return _person(session.user_id) if session else None
        if found := tokens.working_token(secret_hash=credentials.digest(token)):
            return _person(found.user_id)
        if not tokens.may_be_tried(token, address):
            return None
        if tokens.is_master_key(token):
            return OPERATOR
        active = config.current()
        if active.scim and credentials.matches(token, read_secret(active.scim.token_file, active)):
            return SCIM_PROVIDER
    return None


def _person(user_id: int | None) -> Party:
    return Party(f"person {user_id}") if user_id else OPERATOR
