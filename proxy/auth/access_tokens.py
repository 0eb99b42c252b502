"""OpenID Connect access tokens in place of keys."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from accounts.callers import Caller
from accounts.changes import EVERYTHING
from accounts.identity import synthetic_keys
from accounts.identity.claims import TokenClaims
from accounts.identity.provider import Provider
from accounts.identity.refusals import SignInRefused
from accounts.identity.verification import InvalidToken, UnknownKey, verify_access_token
from llmflow.core.config.schema.identity import Jwt
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job
from proxy.auth.cache import KeyCache

logger = logging.getLogger(__name__)

CHECK_SECONDS = 10
# Anyone can send bad tokens without end. The rest are only counted, in the next check's log line.
MAX_REFUSALS_LOGGED_PER_CHECK = 50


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
    """Without a `jwt` block it has no settings, and accepts nothing."""

    def __init__(self, ttl: float, clock: Callable[[], float]) -> None:
        self.cache = TokenCache(ttl, clock)
        self.settings: Jwt | None = None
        self._keys: _SigningKeys | None = None
        self._clock = clock
        self._refusals = 0
        self.job = Job("refresh-signing-keys", self.refresh, CHECK_SECONDS, at_start=True)

    def configure(self, settings: Jwt | None) -> None:
        """After a change, every cached token is checked again. The same provider's keys are kept."""
        if settings == self.settings:
            return
        source = settings and (settings.issuer, settings.min_refresh, settings.jwks_url)
        if not (self._keys and self._keys.source == source):
            self._keys = _SigningKeys(source, self._clock) if source else None
        self.settings = settings
        self.cache.invalidate(EVERYTHING)
        self.job.wake()

    async def refresh(self) -> None:
        self.cache.forget_expired()
        if (unlogged := self._refusals - MAX_REFUSALS_LOGGED_PER_CHECK) > 0:
            logger.info("refused %d more access tokens", unlogged)
        self._refusals = 0
        if self._keys and self._keys.provider.keys_are_stale():
            await self._keys.refresh()

    async def find_caller(self, token: str) -> Caller | None:
        """Raises `ProviderError` if the provider's being down is why the token cannot be checked."""
        # Read once, so that a reload meanwhile cannot pair one provider's token with another's settings.
        settings, keys = self.settings, self._keys
        if not (settings and keys):
            return None
        try:
            claims = await keys.verify(token, settings)
            caller = await run_query(synthetic_keys.caller_for, settings, claims)
        except (InvalidToken, SignInRefused) as reason:
            self._refusals += 1
            if self._refusals <= MAX_REFUSALS_LOGGED_PER_CHECK:
                logger.info("refused an access token: %s", reason)
            return None
        return replace(caller, valid_until=claims["exp"] + settings.clock_skew)


class _SigningKeys:
    def __init__(self, source: tuple[str, float, str | None], clock: Callable[[], float]) -> None:
        self.source, self.provider = source, Provider(*source, clock)
        self._fetch: asyncio.Task[None] | None = None

    async def verify(self, token: str, settings: Jwt) -> TokenClaims:
        try:
            return verify_access_token(token, self.provider.keys(), settings)
        except UnknownKey:
            await self.refresh()
        return verify_access_token(token, self.provider.latest_keys(), settings)

    async def refresh(self) -> None:
        """However many tokens are waiting, they share one fetch on one thread."""
        if self._fetch is None or self._fetch.done():
            if not self.provider.may_refresh_keys():
                return
            self._fetch = asyncio.create_task(asyncio.to_thread(self.provider.refresh_keys))
        await asyncio.shield(self._fetch)
