import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from accounts import credentials, failures
from accounts.addresses import IPAddress
from accounts.callers import Caller, find_caller
from accounts.changes import Change, changed
from accounts.database import DatabaseUnavailable, run_query
from llmflow.config import Config
from proxy.auth.cache import KeyCache
from proxy.auth.last_use import LastUse
from proxy.auth.rotation import keep_rotating
from proxy.errors import ApiError, unavailable
from proxy.exchange import Exchange

logger = logging.getLogger(__name__)

# Lookups of unknown secrets that may wait for the database at once.
MAX_LOOKUPS = 1024


class Authenticator:
    def __init__(self, config: Config, clock: Callable[[], float]) -> None:
        self.cache = KeyCache(config.key_cache_ttl, clock)
        self.last_use = LastUse()
        self._config, self._clock = config, clock
        self._lookups: dict[tuple[str, int], asyncio.Task[Caller | None]] = {}

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        changed.connect(self._on_change)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.last_use.run())
            tasks.create_task(keep_rotating(self._config))

    async def close(self) -> None:
        changed.disconnect(self._on_change)
        await self.last_use.flush()

    def _on_change(self, change: Change, **signal: Any) -> None:
        # This is queued before the admin's response is, so it comes before their next request.
        self._loop.call_soon_threadsafe(self.cache.invalidate, change)

    async def authenticate(self, exchange: Exchange) -> Caller:
        secret = credentials.bearer_token(exchange.header(b"authorization")) or exchange.header(b"x-api-key")
        caller = await self._identify(secret, exchange.client)
        if caller is None or caller.valid_until <= time.time():
            failures.limit.count(exchange.client)
            message = (
                "The API key is missing, wrong, expired or revoked. Send it as: Authorization: Bearer KEY"
            )
            raise ApiError(401, "invalid_api_key", message)
        if caller.allowlists and not caller.may_call_from(exchange.client):
            raise ApiError(403, "network_not_allowed", "Requests from your network are not allowed.")
        self.last_use.note(caller.key_id)
        return caller

    async def _identify(self, secret: str, client: IPAddress | None) -> Caller | None:
        digest = credentials.digest(secret)
        if known := self.cache.known(digest):
            return known.caller if known.fresh_until > self._clock() else await self._look_up(digest)
        if wait := failures.limit.retry_after(client):
            message = "Too many failed authentications from your network. Check your key, then wait."
            raise ApiError(429, "too_many_auth_failures", message, retry_after=wait)
        if not secret.startswith(credentials.KEY_PREFIX) or self.cache.is_recent_miss(digest):
            return None
        if len(self._lookups) >= MAX_LOOKUPS:
            raise unavailable("overloaded", "Too many keys are waiting to be checked.")
        return await self._look_up(digest)

    async def _look_up(self, digest: str) -> Caller | None:
        """Requests that bring the same secret at once share one query."""
        lookup = (digest, self.cache.generation)
        if lookup not in self._lookups:
            self._lookups[lookup] = asyncio.create_task(self._query(*lookup))
        return await asyncio.shield(self._lookups[lookup])

    async def _query(self, digest: str, generation: int) -> Caller | None:
        try:
            caller = await run_query(find_caller, digest)
        except DatabaseUnavailable as error:
            logger.error("cannot look up a key: %s", error)
            raise unavailable("database_unavailable", "The gateway cannot check this key.") from None
        finally:
            del self._lookups[digest, generation]
        self.cache.remember(digest, caller, generation)
        return caller
