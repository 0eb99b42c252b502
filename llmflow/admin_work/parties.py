"""Finds whose work a request is. This grants nothing: the view still authenticates it."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from asgiref.sync import ThreadSensitiveContext
from cachetools import TTLCache
from channels.db import database_sync_to_async
from django.db import Error
from django.http import parse_cookie

from accounts import credentials
from accounts.identity import origins, session_store
from accounts.identity.models import Session
from accounts.models import AdminToken
from accounts.services import tokens
from llmflow.admin_work.queue import WAIT_SECONDS, Party
from llmflow.core import config
from llmflow.core.addresses import IPAddress, client_address, proxy_headers
from llmflow.core.config.secrets import SecretError, read_secret
from proxy.http.request import Scope

OPERATOR = Party("operator")
CREDENTIALS_PER_LOOKUP = 500


class Credential(NamedTuple):
    digest: str
    is_cookie: bool = False


known: TTLCache[Credential, Party] = TTLCache(10_000, 600, time.monotonic)
# The requests whose credential is not known, each with the event that is set once it has been looked up.
_waiting: dict[asyncio.Event, Credential] = {}
_lookups: asyncio.Task[None] | None = None


def address_of(scope: Scope) -> IPAddress | None:
    peer = (scope.get("client") or [""])[0]
    return client_address(peer, proxy_headers(scope["headers"]), config.current().trusted_proxies)


def strangers_at(address: IPAddress | None, purpose: str = "") -> Party:
    """One host may use every address of an IPv6 /64."""
    return Party(f"{address.packed[:8].hex() if address else ''} {purpose}", is_stranger=True)


async def party_of(scope: Scope) -> Party:
    """All of a person's tokens and sessions are one party."""
    token = credentials.bearer_token(_header(scope, b"authorization"))
    cookie = origins.read_cookie(parse_cookie(_header(scope, b"cookie")), origins.SESSION_COOKIE)
    # The console reads the cookie alone, so a made-up token beside it must not hide whose work it is.
    if cookie and not scope["path"].startswith(("/admin/", "/scim/")):
        token = ""
    address = address_of(scope)
    if not (secret := token or cookie) or not tokens.may_be_tried(secret, address):
        return strangers_at(address)
    if (credential := Credential(credentials.digest(secret), is_cookie=not token)) not in known:
        await _wait_for_lookup(credential)
    return known.get(credential) or strangers_at(address)


def _header(scope: Scope, wanted: bytes) -> str:
    return b"; ".join(value for name, value in scope["headers"] if name == wanted).decode("latin-1")


async def _wait_for_lookup(credential: Credential) -> None:
    global _lookups
    _waiting[looked_up := asyncio.Event()] = credential
    if not _lookups or _lookups.done():
        _lookups = asyncio.create_task(_look_up_waiting())
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(looked_up.wait(), WAIT_SECONDS)
    finally:
        _waiting.pop(looked_up, None)


async def _look_up_waiting() -> None:
    """Many at once, so that a flood of wrong credentials costs little and keeps out no valid one."""
    while batch := dict(islice(_waiting.items(), CREDENTIALS_PER_LOOKUP)):
        async with ThreadSensitiveContext():
            known.update(await database_sync_to_async(_find)(set(batch.values())))
        for looked_up in batch:
            looked_up.set()
            _waiting.pop(looked_up, None)


def _find(wanted: set[Credential]) -> dict[Credential, Party]:
    found: dict[Credential, Party] = {}
    # The view meets the same fault, and reports it.
    with contextlib.suppress(Error):
        found.update(_stored({credential.digest for credential in wanted}))
    if any(not credential.is_cookie for credential in wanted - found.keys()):
        found.update(_configured())
    return found


def _stored(digests: Collection[str]) -> Iterator[tuple[Credential, Party]]:
    for token in AdminToken.objects.live().filter(secret_hash__in=digests):
        if tokens.working_token(pk=token.pk):
            yield Credential(token.secret_hash), _person(token.user_id)
    for session in Session.objects.filter(pk__in=digests):
        if session_store.valid_session(session.pk):
            yield Credential(session.pk, is_cookie=True), _person(session.user_id)


def _configured() -> Iterator[tuple[Credential, Party]]:
    active = config.current()
    files = {Party(f"identity provider {org}"): scim.token_file for org, scim in active.scim_blocks.items()}
    for party, file in {**files, OPERATOR: active.master_key_file}.items():
        with contextlib.suppress(SecretError):
            if file:
                yield Credential(credentials.digest(read_secret(file, active))), party


def _person(user_id: int | None) -> Party:
    return Party(f"person {user_id}") if user_id else OPERATOR
