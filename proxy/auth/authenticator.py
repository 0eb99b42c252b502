"""Turns a key or an access token into a caller, from the cache where it can."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import islice
from typing import Any

from accounts import auth_failures, credentials
from accounts.callers import Caller
from accounts.changes import Change, changed
from accounts.identity.provider import ProviderError, SetupFault
from llmflow.core.addresses import IPAddress
from llmflow.core.config import Config
from llmflow.core.db.queries import DatabaseUnavailable
from llmflow.core.jobs import Job
from proxy.auth import rotation
from proxy.auth.access_tokens import AccessTokens
from proxy.auth.cache import CachedKey, KeyCache
from proxy.auth.database_outage import DatabaseOutage
from proxy.auth.front_ends import FrontEnds
from proxy.auth.key_lookups import KeyLookups
from proxy.auth.last_use import LastUse
from proxy.auth.named_people import Header
from proxy.errors import (
    ApiError,
    KeyRefused,
    cannot_check_key,
    key_suspended,
    network_not_allowed,
    unavailable,
)

# Unknown keys that may wait for the database at once. As many access tokens may.
MAX_LOOKUPS = 2000
# How long a known key waits to be read again before it is served as it was.
REREAD_SECONDS = 2.0
# A key that is used in this last part of its time in the cache is read again in the background.
RENEWAL_PART = 1 / 5
RENEWAL_SECONDS = 1
# Few enough that a request's own lookup is not kept long behind them.
RENEWALS_AT_ONCE = 50

Find = Callable[[], Awaitable[Caller | None]]


class Authenticator:
    def __init__(self, config: Config, clock: Callable[[], float]) -> None:
        self.cache = KeyCache(config.key_cache_ttl, clock)
        self.last_use = LastUse()
        self.outage = DatabaseOutage()
        # The hashes of cached keys that are in use and about to go stale.
        self._to_renew: set[str] = set()
        self.tokens = AccessTokens(config.key_cache_ttl, clock)
        self._config, self._clock = config, clock
        self._keys = KeyLookups()
        self.front_ends = FrontEnds(self.cache.changes, self.outage, config.key_cache_ttl, clock)
        # The hashes of front ends' keys, which are kept fresh however long their people pause.
        self._front_end_keys: set[str] = set()

    def start(self, after_change: Callable[[], None]) -> None:
        self._after_change = after_change
        self._loop = asyncio.get_running_loop()
        changed.connect(self._on_change)

    def jobs(self) -> list[Job]:
        jobs = [self.last_use.job, self.outage.job, Job("renew-keys", self.renew_keys, RENEWAL_SECONDS)]
        jobs.append(Job("read-front-ends-people", self.front_ends.refresh, RENEWAL_SECONDS))
        return jobs + rotation.jobs(self._config) + [self.tokens.job, self._keys.imports.job]

    async def renew_keys(self) -> None:
        self.cache.drop_old_misses()
        for digest in list(self._front_end_keys):
            known = self.cache.known(digest)
            if not (known and known.caller.front_end and known.caller.valid_until > time.time()):
                self._front_end_keys.discard(digest)
            elif known.fresh_until - self._clock() < self._config.key_cache_ttl * RENEWAL_PART:
                self._to_renew.add(digest)
        if not self._front_end_keys:
            self.front_ends.forget()
        while some := list(islice(self._to_renew, RENEWALS_AT_ONCE)):
            await asyncio.gather(*map(self._renew, some))

    async def _renew(self, digest: str) -> None:
        try:
            # If it cannot be read it goes stale, and its next request deals with that.
            with contextlib.suppress(ApiError):
                await self._look_up_key(digest)
        finally:
            self._to_renew.discard(digest)

    def close(self) -> None:
        changed.disconnect(self._on_change)

    def _on_change(self, change: Change, **signal: Any) -> None:
        # Queued ahead of the admin's response, so that their next request already sees the change.
        self._loop.call_soon_threadsafe(self.invalidate, change)

    def invalidate(self, change: Change) -> None:
        self.cache.invalidate(change)
        self.tokens.cache.invalidate(change)
        self._after_change()

    async def authenticate(self, secret: str, client: IPAddress | None, header: Header) -> Caller:
        try:
            caller = await self._identify(secret)
        except SetupFault:
            # Neither this nor an outage is the client's failure, so neither counts against its network.
            raise _refusal() from None
        except ProviderError:
            reason = "The identity provider is down, so this token cannot be checked."
            raise unavailable("identity_provider_unavailable", reason) from None
        if caller is None or caller.valid_until <= time.time():
            error = _refusal()
            if wait := auth_failures.limit.count(client, secret):
                message = "Too many failed authentications from your network. Check your key, then wait."
                error = ApiError(429, "too_many_auth_failures", message, retry_after=wait)
            raise KeyRefused(error, caller, *caller.ending) if caller and caller.secret_hash else error
        self.let_in(caller, client)
        if caller.front_end:
            self._front_end_keys.add(caller.secret_hash)
            # The person's own team may have an allowlist too.
            return self.let_in(await self.front_ends.caller_for(caller, caller.front_end, header), client)
        return caller

    def let_in(self, caller: Caller, client: IPAddress | None) -> Caller:
        """Checks the caller's allowlists and that the key is not suspended, and notes its use."""
        if caller.allowlists and not caller.may_call_from(client):
            raise KeyRefused(network_not_allowed(), caller)
        if caller.why_suspended:
            raise KeyRefused(key_suspended(caller.why_suspended), caller)
        self.last_use.note(caller.key_id)
        return caller

    async def _identify(self, secret: str) -> Caller | None:
        digest = credentials.digest(secret)
        # An imported key may have been chosen by hand, with the two dots of an access token.
        is_token = secret.count(".") == 2 and not secret.startswith(credentials.KEY_PREFIXES)
        tokens = self.tokens if is_token and self.tokens.settings else None
        cache = tokens.cache if tokens else self.cache
        if known := cache.known(digest):
            if (left := known.fresh_until - self._clock()) > 0:
                if not tokens and left < self._config.key_cache_ttl * RENEWAL_PART:
                    self._to_renew.add(digest)
                return known.caller
        elif not (tokens or self._may_be_key(secret, digest)):
            return None
        elif len(cache.lookups) >= MAX_LOOKUPS:
            raise unavailable("overloaded", "Too many keys are waiting to be checked.")
        if tokens:
            look_up = partial(self._look_up, digest, cache, partial(tokens.find_caller, secret))
        else:
            look_up = partial(self._look_up_key, digest)
        return await (self._read_again(known, look_up) if known and not known.has_changed else look_up())

    def _may_be_key(self, secret: str, digest: str) -> bool:
        return secret.startswith(credentials.KEY_PREFIXES) and not self.cache.is_recent_miss(digest)

    async def _read_again(self, known: CachedKey, look_up: Find) -> Caller | None:
        """If the database is down, the cached caller is served. Whether to refuse is up to the budgets."""
        try:
            async with asyncio.timeout(REREAD_SECONDS):
                return await look_up()
        except TimeoutError:
            self.outage.begin(f"no answer within {REREAD_SECONDS:g} s")
        except ApiError:
            pass
        if known.has_changed:
            raise cannot_check_key()
        return known.caller

    async def _look_up_key(self, digest: str) -> Caller | None:
        return await self._look_up(digest, self.cache, partial(self._keys.find, digest))

    async def _look_up(self, digest: str, cache: KeyCache, find: Find) -> Caller | None:
        """Requests that bring the same secret at once share one query."""
        if self.outage.is_on:
            raise cannot_check_key()
        lookup = (digest, cache.changes.count)
        if lookup not in cache.lookups:
            cache.lookups[lookup] = asyncio.create_task(self._query(*lookup, cache, find))
            # All who waited for it may have gone by the time that it fails.
            cache.lookups[lookup].add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(cache.lookups[lookup])

    async def _query(self, digest: str, begun_after: int, cache: KeyCache, find: Find) -> Caller | None:
        try:
            changes_seen, caller = begun_after, await find()
            if caller and cache.changes.touches(caller, since=changes_seen):
                changes_seen, caller = cache.changes.count, await find()
        except DatabaseUnavailable as error:
            self.outage.begin(error)
            raise cannot_check_key() from None
        finally:
            del cache.lookups[digest, begun_after]
        cache.remember(digest, caller, changes_seen)
        return caller


def _refusal() -> ApiError:
    """The same whatever the reason, so that it tells a guesser nothing."""
    message = "The API key is missing, wrong, expired or revoked. Send it as: Authorization: Bearer KEY"
    return ApiError(401, "invalid_api_key", message)
