"""Turns a key or an access token into a caller, from the cache where it can."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from accounts import auth_failures, credentials
from accounts.callers import Caller, find_caller
from accounts.changes import Change, changed
from accounts.identity.provider import ProviderError, SetupFault
from llmflow.core.addresses import IPAddress
from llmflow.core.config import Config
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from llmflow.core.jobs import Job
from proxy.auth import rotation
from proxy.auth.access_tokens import AccessTokens
from proxy.auth.cache import CachedKey, KeyCache
from proxy.auth.database_outage import DatabaseOutage
from proxy.auth.last_use import LastUse
from proxy.auth.sieve import Sieve, too_many_lookups
from proxy.errors import ApiError, cannot_check_key, key_suspended, network_not_allowed, unavailable

# Lookups of unknown secrets that may wait for the database at once.
MAX_LOOKUPS = 1024
# With this many under way, further unknown keys go through the sieve first.
FLOOD_LOOKUPS = 4
# How long a known key waits to be read again before it is served as it was.
REREAD_SECONDS = 2.0
# A key that is used in this last part of its time in the cache is read again in the background.
RENEWAL_PART = 1 / 5
RENEWAL_SECONDS = 1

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
        self._sieve = Sieve()
        self._lookups: dict[tuple[str, int], asyncio.Task[Caller | None]] = {}

    def start(self, after_change: Callable[[], None]) -> None:
        self._after_change = after_change
        self._loop = asyncio.get_running_loop()
        changed.connect(self._on_change)

    def jobs(self) -> list[Job]:
        jobs = [self.last_use.job, self.outage.job, Job("renew-keys", self.renew_keys, RENEWAL_SECONDS)]
        return jobs + rotation.jobs(self._config) + [self.tokens.job]

    async def renew_keys(self) -> None:
        """One at a time, which leaves the other threads to lookups that a request is waiting for."""
        for digest in list(self._to_renew):
            # If it cannot be read it goes stale, and its next request deals with that.
            with contextlib.suppress(ApiError):
                await self._look_up_key(digest)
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

    async def authenticate(self, secret: str, client: IPAddress | None) -> Caller:
        try:
            caller = await self._identify(secret, client)
        except SetupFault:
            # Neither this nor an outage is the client's failure, so neither counts against its network.
            raise _refusal() from None
        except ProviderError:
            reason = "The identity provider is down, so this token cannot be checked."
            raise unavailable("identity_provider_unavailable", reason) from None
        if caller is None or caller.valid_until <= time.time():
            if wait := auth_failures.limit.count(client, secret):
                message = "Too many failed authentications from your network. Check your key, then wait."
                raise ApiError(429, "too_many_auth_failures", message, retry_after=wait)
            raise _refusal()
        return self.let_in(caller, client)

    def let_in(self, caller: Caller, client: IPAddress | None) -> Caller:
        """Checks the caller's allowlists and that the key is not suspended, and notes its use."""
        if caller.allowlists and not caller.may_call_from(client):
            raise network_not_allowed()
        if caller.why_suspended:
            raise key_suspended(caller.why_suspended)
        self.last_use.note(caller.key_id)
        return caller

    async def _identify(self, secret: str, client: IPAddress | None) -> Caller | None:
        digest = credentials.digest(secret)
        tokens = self.tokens if self.tokens.settings and secret.count(".") == 2 else None
        cache = tokens.cache if tokens else self.cache
        if known := cache.known(digest):
            if (left := known.fresh_until - self._clock()) > 0:
                if not tokens and left < self._config.key_cache_ttl * RENEWAL_PART:
                    self._to_renew.add(digest)
                return known.caller
        elif not (tokens or await self._may_be_key(secret, digest, client)):
            return None
        elif len(self._lookups) >= MAX_LOOKUPS:
            raise too_many_lookups()
        if tokens:
            look_up = partial(self._look_up, digest, cache, partial(tokens.find_caller, secret))
        else:
            look_up = partial(self._look_up_key, digest)
        return await (self._read_again(known, look_up) if known and not known.has_changed else look_up())

    async def _may_be_key(self, secret: str, digest: str, client: IPAddress | None) -> bool:
        if not secret.startswith(credentials.KEY_PREFIX) or self.cache.is_recent_miss(digest):
            return False
        is_flood = len(self._lookups) >= FLOOD_LOOKUPS or auth_failures.limit.retry_after(client)
        return not is_flood or self.outage.is_on or await self._sieve.is_key(digest)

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
        return await self._look_up(digest, self.cache, partial(run_query, find_caller, digest))

    async def _look_up(self, digest: str, cache: KeyCache, find: Find) -> Caller | None:
        """Requests that bring the same secret at once share one query."""
        if self.outage.is_on:
            raise cannot_check_key()
        lookup = (digest, cache.changes.count)
        if lookup not in self._lookups:
            self._lookups[lookup] = asyncio.create_task(self._query(*lookup, cache, find))
            # All who waited for it may have gone by the time that it fails.
            self._lookups[lookup].add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._lookups[lookup])

    async def _query(self, digest: str, begun_after: int, cache: KeyCache, find: Find) -> Caller | None:
        try:
            changes_seen, caller = begun_after, await find()
            if caller and cache.changes.touches(caller, since=changes_seen):
                changes_seen, caller = cache.changes.count, await find()
        except DatabaseUnavailable as error:
            self.outage.begin(error)
            raise cannot_check_key() from None
        finally:
            del self._lookups[digest, begun_after]
        cache.remember(digest, caller, changes_seen)
        return caller


def _refusal() -> ApiError:
    """The same whatever the reason, so that it tells a guesser nothing."""
    message = "The API key is missing, wrong, expired or revoked. Send it as: Authorization: Bearer KEY"
    return ApiError(401, "invalid_api_key", message)
