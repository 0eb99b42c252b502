"""OpenID Connect access tokens in place of keys."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from accounts.callers import Caller
from accounts.identity import synthetic_keys
from accounts.identity.claims import TokenClaims
from accounts.identity.provider import Provider, ProviderError
from accounts.identity.refusals import SignInRefused
from accounts.identity.verification import InvalidToken, UnknownKey, verify_access_token
from llmflow.core.config.schema.identity import Jwt
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job
from proxy.auth.cache import KeyCache

logger = logging.getLogger(__name__)

CHECK_SECONDS = 10


class TokenCache(KeyCache):
    """Apart from the keys' cache, since each person brings a new token every few minutes."""

    def is_recent_miss(self, digest: str) -> bool:
        """A token that was refused may be good a moment later, once its signing key has been fetched."""
        return False

    def forget_expired(self) -> None:
        now = time.time()
        for digest in [digest for digest, known in self._known.items() if known.caller.valid_until <= now]:
            del self._known[digest]


class AccessTokens:
    def __init__(self, settings: Jwt, ttl: float, clock: Callable[[], float]) -> None:
        self.cache = TokenCache(ttl, clock)
        self._settings = settings
        self._provider = Provider(settings.issuer, settings.min_refresh, settings.jwks_url, clock)
        self._fetch: asyncio.Task[None] | None = None
        self.job = Job("refresh-signing-keys", self.refresh, CHECK_SECONDS, at_start=True)

    async def refresh(self) -> None:
        self.cache.forget_expired()
        if self._provider.keys_are_stale():
            await self._refresh_keys()

    async def find_caller(self, token: str) -> Caller | None:
        """Raises `ProviderError` if the provider's being down is why the token cannot be checked."""
        try:
            claims = await self._verify(token)
            caller = await run_query(synthetic_keys.caller_for, self._settings, claims)
        except (InvalidToken, SignInRefused) as reason:
            logger.info("refused an access token: %s", reason)
            return None
        return replace(caller, valid_until=claims["exp"] + self._settings.clock_skew)

    async def _verify(self, token: str) -> TokenClaims:
        try:
            return verify_access_token(token, self._provider.keys(), self._settings)
        except UnknownKey:
            await self._refresh_keys()
        if not (keys := self._provider.keys()):
            raise ProviderError("it has given no keys")
        return verify_access_token(token, keys, self._settings)

    async def _refresh_keys(self) -> None:
        """However many tokens are waiting, they share one fetch on one thread."""
        if self._fetch is None or self._fetch.done():
            if not self._provider.may_refresh_keys():
                return
            self._fetch = asyncio.create_task(asyncio.to_thread(self._provider.refresh_keys))
        await asyncio.shield(self._fetch)
